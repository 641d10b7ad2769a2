"""Run `broadloom` commands in real processes. They fork from the server of `tests.ranks`, which has torch loaded."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import yaml

from tests.ranks import settle_in

SMALL_RUN = {
    "output": "run",
    "model": {
        "architecture": {
            "model_type": "llama",
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
    },
    "data": {"train": "corpus.jsonl", "sequence_length": 32},
    "training": {"steps": 12, "batch_size": 4, "device": "cpu"},
    "optimizer": {"lr": 3e-3},
    "checkpoint": {"every": 3},
}


def write_small_run(folder, documents=200):
    """Write `SMALL_RUN` as run.yaml, and its data. Commands must run in that folder."""
    texts = (
        f"{number} times {number % 7} is {number * (number % 7)}. " * (1 + number % 3) for number in range(documents)
    )
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (folder / "run.yaml").write_text(yaml.safe_dump(SMALL_RUN, sort_keys=False))


class Job:
    """A process that calls `function(*args)`, in a process group of its own as a shell would start it."""

    def __init__(self, function, *args):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        job = (function, args, self.folder, Path.cwd(), dict(os.environ))
        self.process = multiprocessing.get_context("forkserver").Process(target=_run, args=job)
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()

    @property
    def stdout(self):
        return self._read("stdout")

    @property
    def stderr(self):
        return self._read("stderr")

    @property
    def status(self):
        return self.process.exitcode

    def wait(self, timeout=240):
        self.process.join(timeout)
        assert self.status is not None, f"it hangs:\n{self.stderr}"
        return self

    def wait_until(self, condition, timeout=240):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.status is None or condition(), f"it ended with {self.status}:\n{self.stderr}"
            assert time.monotonic() < deadline, f"it hangs:\n{self.stderr}"
            time.sleep(0.005)

    def _read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""


def start(*arguments):
    """Start `broadloom ARGUMENTS`. Use the job in a `with`, which leaves no process behind."""
    return Job(_main, [str(argument) for argument in arguments])


def run(*arguments, status=0):
    """Run `broadloom ARGUMENTS` to its end, which must have this status and no traceback."""
    with start(*arguments) as job:
        job.wait()
    assert job.status == status and "Traceback" not in job.stderr, f"status {job.status}:\n{job.stderr}"
    return job


def _main(arguments):
    from broadloom.cli import main

    main(arguments)


def _run(function, args, folder, directory, environment):
    os.setpgid(0, 0)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS="1")
    tempfile.tempdir = str(folder)  # so that nothing stays behind when the job is killed
    settle_in()
    for stream, name in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
    function(*args)
