"""Kill training runs at random moments, and check that none loses more than the steps since its last checkpoint.

    python -m benchmarks.faults --kills 100 --seed 0

The seed fixes each kill's layout, victim, phase and delay. Where exactly it lands still depends on the machine.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.commands import run, start, write_small_run

STEPS = 12
KILLS_IN_A_RUN = 4
LAYOUTS = {
    "1 rank": (1, []),
    "2 ranks, ZeRO-3": (2, []),
    "3 ranks, ZeRO-1": (3, ["parallel.zero=1"]),
    "2 ranks, pipeline": (2, ["parallel.pipeline=2", "training.micro_batch_size=1"]),
}
# What lies on the disk during each phase, and stays there after a kill.
TRACES = {"preparing": "cache/*/*.partial", "saving": "run/checkpoints/.partial-*", "exporting": "run/.model*.partial"}


@dataclass(frozen=True)
class Outcome:
    weights: bytes
    curve: list[tuple]


def campaign(folder, kills, seed, layouts=tuple(LAYOUTS)):
    """Returns how many kills each layout, victim and phase got. Any loss raises."""
    chance, tally, unbroken = random.Random(seed), Counter(), {}
    write_small_run(folder, documents=4000)
    with chdir(folder):
        for trial in range(10 * kills):
            if tally["kills"] >= kills:
                break
            layout = layouts[trial % len(layouts)]
            ranks, overrides = LAYOUTS[layout]
            command = ["train", "run.yaml", "data.cache=cache", "checkpoint.every=2", *overrides, "--ranks", ranks]
            if layout not in unbroken:
                unbroken[layout] = finish(command)
            for attempt in range(min(KILLS_IN_A_RUN, kills - tally["kills"])):
                if labels := kill_once(command, chance, attempt):
                    tally.update(["kills", layout, *labels])
            assert finish(command) == unbroken[layout], f"trial {trial}, {layout}: it differs from the unbroken run"
            tally["runs"] += 1
            print(f"trial {trial}, {layout}: the same as the unbroken run; {tally['kills']} kills so far", flush=True)
    return tally


def kill_once(command, chance, attempt):
    """Start the run and kill it. Returns the victim and the phase, or nothing if the run finished first."""
    phases = ["preparing"] if attempt == 0 else ["saving", "saving", "training"]
    phase = chance.choice(phases + ["exporting"] * (attempt == KILLS_IN_A_RUN - 1))
    victim, which, delay = chance.choice(["job", "job", "rank", "launcher"]), chance.random(), chance.random()
    whole, starts = last_checkpoint(), len(lines("starts.jsonl"))
    leftovers = set().union(*map(traces, TRACES))
    target = whole + chance.randint(1, 3)

    def is_time():
        started = len(lines("starts.jsonl")) > starts
        if phase == "training":
            return started and len(lines("metrics.jsonl")) >= min(target, STEPS)
        return bool(traces(phase) - leftovers) or (phase == "preparing" and started)

    with start(*command) as job:
        job.wait_until(lambda: job.status is not None or is_time())
        time.sleep(delay * (0.005 if phase in ("saving", "exporting") else 0.05))
        victim = kill(job, victim, which)
    assert "Traceback" not in job.stderr and (job.status == 0 or victim), job.stderr
    check_resumed_from(whole, starts)
    landed = next((name for name in reversed(TRACES) if traces(name) - leftovers), "other")
    return [f"victim: {victim}", f"phase: {landed}"] if job.status != 0 else []


def kill(job, victim, which):
    """Send SIGKILL, and wait until every process of the job has ended by itself."""
    try:
        launcher = psutil.Process(job.process.pid)
        ranks = launcher.children()
        if not ranks or victim == "job":
            victim = "job"
            os.killpg(launcher.pid, signal.SIGKILL)
        else:
            (launcher if victim == "launcher" else ranks[int(which * len(ranks))]).kill()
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


def finish(command):
    """Run to the end, and clear the folder for the next trial."""
    whole, starts = last_checkpoint(), len(lines("starts.jsonl"))
    job = run(*command)
    check_resumed_from(whole, starts)
    assert "damaged" not in job.stderr and not any(map(traces, TRACES)), job.stderr
    rows = [json.loads(line) for line in lines("metrics.jsonl")]
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    curve = [(row["loss"], row["grad_norm"], row["lr"], row["target_tokens"]) for row in rows]
    outcome = Outcome(Path("run/model/model.safetensors").read_bytes(), curve)
    shutil.rmtree("run")
    shutil.rmtree("cache")
    return outcome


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
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(["torch._dynamo", "broadloom.cli", "broadloom.training.loop"])
    with tempfile.TemporaryDirectory() as folder:
        tally = campaign(Path(folder), arguments.kills, arguments.seed)
    for label, count in sorted(tally.items()):
        print(f"{count:4}  {label}")


if __name__ == "__main__":
    main()
