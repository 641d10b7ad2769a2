import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import broadloom
from benchmarks.faults import KINDS, campaign
from tests.commands import SMALL_RUN, Job, run, start, write_small_run

pytestmark = pytest.mark.slow

ENDLESS = ["training.steps=100000", "checkpoint.every=100000", "optimizer.schedule=constant"]


@pytest.fixture(autouse=True)
def _small_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_small_run(tmp_path)


def rows(folder="run"):
    path = Path(folder) / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def checkpoints():
    return sorted(int(path.name.removeprefix("step-")) for path in Path("run/checkpoints").iterdir())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_help_and_config_errors_load_no_torch():
    script = (
        "import atexit, contextlib, sys, broadloom.cli\n"
        "atexit.register(lambda: print('torch' in sys.modules))\n"
        "with contextlib.suppress(SystemExit): broadloom.cli.main(['--help'])\n"
        "broadloom.cli.main(['train', 'run.yaml', 'optimizer.clp=1'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[-1]) == (1, "False")
    assert done.stderr == "error: command line: optimizer.clp: unknown key. Did you mean clip?\n"


def test_a_run_trains_validates_scores_and_stays_finished():
    command = [
        "train",
        "run.yaml",
        "data.validation=corpus.jsonl",
        "training.evaluate_every=8",
        "data.sequence_length=128",
    ]
    job = run(*command)
    assert job.stdout == "" and "step 12/12" in job.stderr
    assert rows()[-1]["loss"] < rows()[0]["loss"]
    assert [row["step"] for row in rows() if "validation_loss" in row] == [8, 12]
    assert broadloom.load_config("run/config.yaml") == broadloom.load_config("run.yaml", command[2:])

    score = json.loads(run("eval", "run", "corpus.jsonl", "--sequence-length", 128, "--json").stdout)
    assert score["loss"] == pytest.approx(rows()[-1]["validation_loss"], rel=1e-5)
    texts = [json.loads(line)["text"] for line in Path("corpus.jsonl").read_text().splitlines()]
    assert score["target_tokens"] == sum(map(len, texts))

    before = contents("run")
    assert "already finished" in run(*command).stderr
    assert contents("run") == before


def test_training_from_python_leaves_the_process_as_it_was(tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    broadloom.train(SMALL_RUN | {"output": tmp_path / "python"}, ["training.steps=2"])
    assert len(rows("python")) == 2 and signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(
    ("override", "content", "expected"),
    [
        ("data.train=absent.txt", None, "absent.txt"),
        ("data.train=empty.jsonl", b"", "empty.jsonl"),
        ("data.train=cut.jsonl.gz", b"\x1f\x8b\x08\0\0\0\0\0\0\3\xabV*I\xad(", "cut.jsonl.gz"),
        ("data.validation=broken.jsonl", b'{"text": "a"}\n{"text": \n', "broken.jsonl, line 2"),
        ("model.architecture.model_type=t5", None, "command line: model.architecture.model_type"),
        ("model.architecture.hidden_sise=8", None, "hidden_size"),
        ("parallel.tensor=2", None, "command line: parallel"),
    ],
)
def test_bad_input_gets_one_message_and_overwrites_nothing(override, content, expected):
    if content is not None:
        Path(override.partition("=")[2]).write_bytes(content)
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    errors = run("train", "run.yaml", override, status=1).stderr.split("error: ")
    assert len(errors) == 2 and expected in errors[1]
    assert contents("run") == {Path("run/notes.txt"): b"mine"}


def test_several_ranks_give_one_message_with_the_line():
    Path("run.yaml").write_text(Path("run.yaml").read_text().replace("value_heads: 2", "value_heads: 3"))
    stderr = run("train", "run.yaml", "--ranks", 2, status=1).stderr
    assert stderr.startswith("error: run.yaml:") and len(stderr.splitlines()) == 1


@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGINT), (1, signal.SIGUSR1), (2, signal.SIGTERM)])
def test_a_signal_saves_the_step_and_a_second_run_is_kept_out(ranks, number):
    with start("train", "run.yaml", *ENDLESS, "--ranks", ranks) as job:
        job.wait_until(rows)
        if ranks > 1:
            assert "is locked by another run" in run("train", "run.yaml", *ENDLESS, status=1).stderr
        os.kill(job.process.pid, number)
        assert job.wait().status == 0, job.stderr
    assert checkpoints() == [len(rows())] and not Path("run/model").exists()
    assert f"Stopped by a signal. The same command goes on from step {len(rows())}." in job.stderr


@pytest.mark.gpu
def test_on_a_gpu_a_run_stops_on_two_ranks_and_resumes_on_one():
    command = ["train", "run.yaml", *ENDLESS, "training.device=cuda", "model.architecture.head_dim=64"]
    with start(*command, "--ranks", 2) as job:
        job.wait_until(lambda: len(rows()) >= 3)
        os.kill(job.process.pid, signal.SIGTERM)
        assert job.wait().status == 0, job.stderr
    (stopped,) = checkpoints()
    run(*command, f"training.steps={stopped + 10}", "logging.profile_steps=" + str(stopped + 5))
    assert [row["step"] for row in rows()] == list(range(1, stopped + 11))
    assert rows()[-1]["loss"] < rows()[0]["loss"] and all(row["memory_reserved"] for row in rows())


def test_the_time_limit_saves_and_the_same_command_goes_on():
    for step in (1, 2):
        assert "Stopped by the time limit" in run("train", "run.yaml", "training.time_limit_minutes=1e-9").stderr
        assert checkpoints()[-1] == len(rows()) == step


def train_with_fault(fault, *arguments):
    from broadloom.cli import main
    from broadloom.training.trainer import Trainer

    real_step = Trainer.step

    def step(trainer, task, number, *rest):
        squared_norm = trainer.gradients.squared_norm
        if os.environ["RANK"] == "1" and fault == "raise" and number == 5:
            raise broadloom.BroadloomError("the disk is gone")
        if os.environ["RANK"] == "1" and fault == "nan" and (number == 2 or number >= 5):
            trainer.gradients.squared_norm = lambda: squared_norm() * math.nan
        result = real_step(trainer, task, number, *rest)
        trainer.gradients.squared_norm = squared_norm
        return result

    Trainer.step = step  # the ranks fork from this process
    main(["train", "run.yaml", "--ranks", "2", *arguments])


@pytest.mark.skipif(sys.platform != "linux", reason="ranks inherit the fault by forking")
def test_when_one_rank_raises_all_exit_and_name_it():
    with Job(train_with_fault, "raise") as job:
        assert job.wait().status == 1
    assert job.stderr.endswith("error: rank 1 failed: the disk is gone\n") and "Traceback" not in job.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="ranks inherit the fault by forking")
def test_bad_gradients_on_one_rank_stop_all_and_spare_the_good_checkpoints():
    with Job(train_with_fault, "nan", "checkpoint.every=1", "training.max_skipped_steps=3") as job:
        assert job.wait().status == 1
    assert "error: The gradient wasn't finite in 3 steps in a row, up to step 7." in job.stderr
    assert [row["step"] for row in rows() if row["grad_norm"] is None] == [2, 5, 6, 7]
    assert checkpoints() == [3, 4]


def test_broken_runs_end_bitwise_as_the_unbroken_one(tmp_path):
    tally = campaign(tmp_path, faults=8, seed=3, most_ranks=2)
    assert all(tally[label] for label in (*KINDS, "ranks: 1", "ranks: 2")), tally
