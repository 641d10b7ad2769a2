"""How long a run's first save holds up training. The 1b workload needs 15 GB of pinned memory and of disk.

A step is timed on the device from its start to the next one's, so the time between steps counts too. `stall_s` is all
the time lost while the save is under way, against the median step before it.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch

import broadloom
from benchmarks import corpus
from benchmarks.runs import WARM_UP_STEPS, workload_config
from benchmarks.workloads import WORKLOADS
from broadloom.config import Config
from broadloom.config.hub import checkpoint_folders
from broadloom.training.trainer import Trainer

SAVED_STEP = 5


class Published(Exception):
    """Ends the run without a last save and an export."""


class Moment:
    def __init__(self) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if torch.cuda.is_available() else None
        if self._event:
            self._event.record()

    def until(self, later: "Moment") -> float:
        if self._event is None:
            return later._time - self._time
        later._event.synchronize()
        return self._event.elapsed_time(later._event) / 1000


def measure(config: Config) -> dict:
    starts, step = [], Trainer.step

    def timed_step(*arguments, **options):
        starts.append(Moment())
        if len(starts) > SAVED_STEP + 1 and checkpoint_folders(config.output):
            raise Published
        return step(*arguments, **options)

    with (
        patch.object(Trainer, "step", timed_step),
        patch("broadloom.checkpoint.Run.is_due", lambda _, step: step == SAVED_STEP),
        suppress(Published),
    ):
        broadloom.train(config)
    seconds = [start.until(end) for start, end in pairwise(starts)]
    usual, saving = statistics.median(seconds[WARM_UP_STEPS : SAVED_STEP - 1]), seconds[SAVED_STEP - 1 :]
    files = checkpoint_folders(config.output)[SAVED_STEP].iterdir()
    return {
        "stall_s": sum(saving) - usual * len(saving),
        "longest_stall_s": max(saving) - usual,
        "step_s": usual,
        "published_within_s": sum(saving[1:]),
        "checkpoint_gb": sum(file.stat().st_size for file in files) / 1e9,
        "steps_s": [round(each, 4) for each in seconds],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, default="1b")
    parser.add_argument("--folder", type=Path, help="on the disk to save to; by default the temporary one")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    workload = WORKLOADS[given.workload]
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        overrides = [*workload.overrides, f"output={folder}/run", "checkpoint.enabled=true", *given.set]
        config = workload_config(workload, corpus.full_rows(workload.sequence_length), 1000, overrides)
        print(json.dumps(measure(config)))


if __name__ == "__main__":
    main()
