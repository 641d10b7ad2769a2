"""Break training runs at random, and check that each still ends bitwise as the unbroken run does.

    python -m benchmarks.faults --faults 300
    python -m benchmarks.faults --faults 10 --kinds kill --ranks 1 --device cuda

Each trial draws a layout, and sometimes steps whose rows give no finite gradient. Its run is broken several times:

kill     SIGKILL to the job, a rank or the launcher, while it prepares, trains, saves or exports
stop     SIGTERM to one of those
ruin     from some step on, a learning rate that ruins the weights, and sometimes SIGTERM in the skipped steps after it
write    a real limit on the size of one rank's files, for a few steps or to the end

The seed fixes all that is drawn. Where exactly a fault lands still depends on the machine.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import resource
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.commands import Job, write_small_run

STEPS = 12
FAULTS_IN_A_RUN = 6
KINDS = ("kill", "stop", "ruin", "write")
# Each has its number of ranks first.
LAYOUTS = (
    (1, "{}"),
    (2, "{zero: 1}"),
    (2, "{zero: 2}"),
    (2, "{zero: 3}"),
    (2, "{tensor: 2}"),
    (2, "{context: 2}"),
    (2, "{pipeline: 2, schedule: 1f1b}"),
    (2, "{pipeline: 2, stages_per_rank: 2}"),
    (3, "{zero: 3}"),
    (4, "{shard_ranks: 2}"),
    (4, "{pipeline: 2, tensor: 2}"),
)
OPTIONS = ("optimizer.offload=true", "checkpoint.keep=1", "model.architecture.tie_word_embeddings=true")
# What lies on the disk during each phase, and stays there after a kill.
TRACES = {"preparing": "cache/*/*.partial", "saving": "run/checkpoints/.partial-*", "exporting": "run/.model*.partial"}
FILE_LIMIT = 20_000  # bytes: less than any rank's weights, and more than the logs


@dataclass(frozen=True)
class Trial:
    ranks: int
    overrides: tuple[str, ...]
    bad_steps: range

    def start(self, ruin_from=math.inf, full_disk=(0, ()), stop_at=None):
        command = ["train", "run.yaml", "data.cache=cache", *self.overrides, "--ranks", str(self.ranks)]
        return Job(train_with_faults, command, self.bad_steps, ruin_from, full_disk, stop_at)


def train_with_faults(command, bad_steps, ruin_from, full_disk, stop_at):
    """The command, with the faults that belong to a step. Its ranks fork from this process, and so have them too."""
    from broadloom.cli import main
    from broadloom.training.trainer import Trainer

    real_step, real_load, real_backward = Trainer.step, Trainer._load, Trainer._backward
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def step(trainer, task, number, lr, *rest):
        if trainer.world.everyone.rank == full_disk[0]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_LIMIT, limits[1]) if number in full_disk[1] else limits)
            if number == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
        return real_step(trainer, task, number, 1e30 if number >= ruin_from else lr, *rest)

    def load(trainer, task, number, rows):
        trainer.has_bad_rows = number in bad_steps
        return real_load(trainer, task, number, rows)

    def backward(trainer, *arguments):
        means, norm = real_backward(trainer, *arguments)
        return means, norm * (math.nan if trainer.has_bad_rows else 1)

    Trainer.step, Trainer._load, Trainer._backward = step, load, backward
    main(command)


def campaign(folder, faults, seed, kinds=KINDS, most_ranks=4, device="cpu"):
    """Returns how many faults there were of each sort. Any loss raises."""
    trials, chance, tally = random.Random(seed), random.Random(-seed - 1), Counter()
    write_small_run(folder, documents=2000)
    with chdir(folder):
        while tally["faults"] < faults:
            trial = draw_trial(trials, most_ranks, device)
            unbroken = finish(trial)
            for attempt in range(min(FAULTS_IN_A_RUN, faults - tally["faults"])):
                kind = min(kinds, key=lambda each: tally[each] + 1.5 * chance.random())  # so that none is left out
                if not Path("run/model").exists() and (labels := break_once(trial, kind, chance, attempt)):
                    tally.update(["faults", f"ranks: {trial.ranks}", *(f"{kind}{label}" for label in labels)])
            assert finish(trial) == unbroken, f"{trial} differs from its unbroken run"
            tally.update(["runs"] + ["runs with bad steps"] * bool(trial.bad_steps))
            print(f"{trial} ends as its unbroken run does; {tally['faults']} faults so far", flush=True)
    return tally


def draw_trial(chance, most_ranks, device):
    ranks = chance.choice([count for count in (1, 1, 2, 2, 2, 2, 3, 4) if count <= most_ranks])
    layout = chance.choice([layout for count, layout in LAYOUTS if count == ranks])
    overrides = [f"parallel={layout}", f"checkpoint.every={chance.randint(1, 3)}", f"training.device={device}"]
    overrides += [option for option in OPTIONS if chance.random() < 0.3]
    overrides += ["model.architecture.head_dim=64"] * (device == "cuda")
    first_bad = chance.randint(2, STEPS)
    return Trial(ranks, tuple(overrides), range(first_bad, first_bad + chance.choice([0, 0, 1, 3])))


def break_once(trial, kind, chance, attempt):
    """Start the run and break it. Returns labels for the tally, or nothing if the fault came too late to matter."""
    whole, starts = last_checkpoint(), len(lines("starts.jsonl"))
    step = min(whole + chance.randint(1, 2), STEPS)
    if kind in ("kill", "stop"):
        job, labels = signal_once(trial, kind, chance, attempt, step)
    elif kind == "ruin":
        step = next((later for later in range(step, STEPS + 1) if later not in trial.bad_steps), STEPS + 1)
        stop_at = chance.choice([None, step, step + 2])
        with trial.start(ruin_from=step, stop_at=stop_at) as job:
            job.wait()
        labels = ["", ", and a stop"][: 1 + bool(stop_at)] if whole < step <= STEPS else []
        assert not labels or (job.status == 1 and "finite" in job.stderr), job.stderr
        assert not labels or (last_checkpoint() < step and not Path("run/model").exists()), job.stderr
    else:
        full = range(step, step + chance.choice([2, 3, STEPS]))
        with trial.start(full_disk=(chance.randrange(trial.ranks), full), stop_at=full.stop) as job:
            job.wait()
        labels = ["", ", outlived" if job.status == 0 else ", fatal"] * ("File too large" in job.stderr)
        assert job.status == 0 or (job.status == 1 and labels), job.stderr
    assert "Traceback" not in job.stderr and last_checkpoint() >= whole, job.stderr
    check_resumed_from(whole, starts)
    return labels


def signal_once(trial, kind, chance, attempt, step):
    phases = ["preparing"] if attempt == 0 else ["saving", "saving", "training"]
    phase = chance.choice(phases + ["exporting"] * 3 * (attempt == FAULTS_IN_A_RUN - 1))
    victim, which, delay = chance.choice(["job", "job", "rank", "launcher"]), chance.random(), chance.random()
    starts, leftovers = len(lines("starts.jsonl")), set().union(*map(traces, TRACES))

    def is_time():
        started = len(lines("starts.jsonl")) > starts
        if phase == "training":
            return started and len(lines("metrics.jsonl")) >= step
        return bool(traces(phase) - leftovers) or (phase == "preparing" and started)

    with trial.start() as job:
        job.wait_until(lambda: job.status is not None or is_time())
        time.sleep(delay * (0.005 if phase == "exporting" else 0.03))
        had_started = len(lines("starts.jsonl")) > starts
        victim = send(job, signal.SIGKILL if kind == "kill" else signal.SIGTERM, victim, which)
    assert job.status == 0 or victim, job.stderr
    if kind == "stop" and had_started:
        # Its last act is to restore the usual handler, so a signal may still end a run that has finished.
        assert job.status == 0 or Path("run/model").exists(), job.stderr
        assert last_checkpoint() == len(lines("metrics.jsonl")), f"a stop lost a step:\n{job.stderr}"
    landed = next((f" while {name}" for name in reversed(TRACES) if traces(name) - leftovers), " at another time")
    struck = job.status != 0 or "Stopped by a signal" in job.stderr
    return job, ["", f" of the {victim}", *[landed] * (kind == "kill")] * struck


def send(job, number, victim, which):
    """Send a signal, and wait until every process of the job has ended by itself."""
    try:
        launcher = psutil.Process(job.process.pid)
        ranks = launcher.children()
        if not ranks or victim == "job":
            victim = "job"
            os.killpg(launcher.pid, number)
        else:
            (launcher if victim == "launcher" else ranks[int(which * len(ranks))]).send_signal(number)
    except (psutil.NoSuchProcess, ProcessLookupError):
        ranks, victim = [], None
    job.wait()
    deadline = time.monotonic() + 60
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            while rank.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, "a rank outlives its launcher"
                time.sleep(0.01)
    return victim


def finish(trial):
    """Run to the end, and clear the folder for the next run. Returns the exported weights, and every step's figures."""
    whole, starts = last_checkpoint(), len(lines("starts.jsonl"))
    with trial.start() as job:
        assert job.wait().status == 0, job.stderr
    check_resumed_from(whole, starts)
    assert "damaged" not in job.stderr and not traces("saving") | traces("exporting"), job.stderr
    rows = [json.loads(line) for line in lines("metrics.jsonl")]
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    curve = [[row.get(key) for key in ("loss", "grad_norm", "lr", "target_tokens", "skipped_steps")] for row in rows]
    weights = Path("run/model/model.safetensors").read_bytes()
    shutil.rmtree("run")
    shutil.rmtree("cache")
    return weights, curve


def check_resumed_from(whole, earlier_starts):
    steps = [json.loads(line)["step"] for line in lines("starts.jsonl")[earlier_starts:]]
    assert steps in ([], [whole]), f"it went on from step {steps}, not from its checkpoint at {whole}"


def last_checkpoint():
    return max((int(path.name.removeprefix("step-")) for path in Path().glob("run/checkpoints/step-*")), default=0)


def traces(phase):
    return set(Path().glob(TRACES[phase]))


def lines(name):
    path = Path("run") / name
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--ranks", type=int, default=4, help="at most")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    multiprocessing.set_forkserver_preload(["torch._dynamo", "broadloom.cli", "broadloom.training.loop"])
    with tempfile.TemporaryDirectory() as folder:
        tally = campaign(Path(folder), given.faults, given.seed, given.kinds, given.ranks, given.device)
    for label, count in sorted(tally.items()):
        print(f"{count:4}  {label}")


if __name__ == "__main__":
    main()
