"""Runs a config through the real trainer, and reads its figures from the run folder."""

import gzip
import json
import logging
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import broadloom
from benchmarks.cases import Case, Figures
from benchmarks.corpus import VOCABULARY
from benchmarks.workloads import Workload
from broadloom.config import Config, load_config
from broadloom.data import RowSet, prepare_data
from broadloom.text import load_tokenizer

GIB = 2**30
WARM_UP_STEPS = 2
_UNCOUNTED = 1.5 / 22.5  # the share of a small card that the planner leaves to the driver and to fragmentation


def workload_config(workload: Workload, data: str, steps: int, overrides: Iterable[str]) -> Config:
    """Its data is tokenised now, so that no case spends its turn on that."""
    settings = {
        "output": "unused",
        "model": {"architecture": workload.architecture},
        "data": {"train": data, "sequence_length": workload.sequence_length},
        "training": {
            "steps": steps,
            "batch_size": workload.batch_size,
            "micro_batch_size": workload.micro_batch_size,
            "recompute_layers": 0,
        },
        "optimizer": {"lr": 1e-4, "warmup_steps": 2},
        "checkpoint": {"enabled": False},
    }
    config = load_config(settings, overrides)
    training_rows(config)
    return config


def training_rows(config: Config) -> RowSet:
    return prepare_data(config, load_tokenizer(config.model)).train


def speed_case(train: Callable[..., Figures], config: Config, **options: object) -> Case:
    """The warm-up is one micro-batch of a shrunken model, which compiles the layers' kernels in little memory."""
    rows = config.training.micro_batch_size or 1
    is_native = train in (train_broadloom, train_beside_plan) and config.model.implementation != "transformers"
    rows = -(-rows // 4) if is_native else rows  # transformers' layers are compiled for each shape
    brief = ["training.steps=1", f"training.batch_size={rows}", f"training.micro_batch_size={rows}"]
    layers = 4 if "linear_num_value_heads" in config.model.architecture else 2  # so that a hybrid has both kinds
    brief += [f"model.architecture.num_hidden_layers={layers}", f"model.architecture.vocab_size={VOCABULARY}"]
    brief += ["optimizer.warmup_steps=0", "logging.profile_steps=[]"]
    return Case(partial(train, config, **options), partial(train, load_config(config, brief)))


def train_broadloom(config: Config) -> Figures:
    logging.basicConfig(level=logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name) / "run"
        broadloom.train(config, [f"output={folder}"])
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        traces = [kernel_times(path) for path in folder.glob("traces/*.json.gz")]
    figures = summary([row for row in rows if row["step"] not in config.logging.profile_steps])
    return figures | ({"profile": traces[0]} if traces else {})


def train_beside_plan(config: Config, cap_gib: float | None = None) -> Figures:
    """Adds the planner's choices and its errors for whole rows. `cap_gib` bounds what torch may reserve."""
    import torch

    from broadloom.plan.forecast import Site, forecast
    from broadloom.training.startup import setup

    plans, configured, hardware_of = [], setup.configured, setup.hardware_of

    def capped(name, memory):
        return hardware_of(name, int(cap_gib * (1 + _UNCOUNTED) * GIB) if cap_gib else memory)

    def recorded(job, card):
        plans.append((configured(job, card), card))
        return plans[-1][0]

    if cap_gib and torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(cap_gib * GIB / torch.cuda.mem_get_info()[1])
    with patch.multiple(setup, configured=recorded, hardware_of=capped):
        figures = train_broadloom(config)
    job, card = plans[0]
    seconds = config.training.batch_size * config.data.sequence_length / figures["tokens_per_s"]
    planned = forecast(job, card, Site(overhead=1.0, co2_per_kwh=0.0), steps=None)
    figures["plan_memory_error"] = planned.peak_memory / GIB / figures["allocated_gib"] - 1
    figures["plan_time_error"] = planned.step.seconds / seconds - 1
    return figures | job.choice._asdict() | {"cuda_graph": "training.cuda_graph" in planned.settings}


def train_transformers(config: Config, attention: str = "sdpa") -> Figures:
    from benchmarks import peer  # slow to import, and only the peer's own process needs it

    return peer.train(config, attention)


def summary(rows: list[dict]) -> Figures:
    """From rows like those of `metrics.jsonl`."""
    timed, last = rows[WARM_UP_STEPS:] or rows[-1:], rows[-1]
    figures = {
        key: statistics.median(row[key] for row in timed)
        for key in ("tokens_per_s", "mfu")
        if last.get(key) is not None
    }
    return figures | {
        "allocated_gib": last["memory_allocated"] / GIB,
        "reserved_gib": last["memory_reserved"] / GIB,
        "reserved_growth_after_step_3_gib": (last["memory_reserved"] - rows[:3][-1]["memory_reserved"]) / GIB,
        **{key: last[key] for key in ("loss", "validation_loss") if key in last},
        "speeds": [round(row["tokens_per_s"]) for row in rows],
        "losses": [row["loss"] for row in rows],
    }


def kernel_times(trace: Path) -> list[tuple[str, int, float]]:
    """Each kernel's name, calls and milliseconds, the longest first."""
    calls, microseconds = Counter(), Counter()
    for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            calls[event["name"]] += 1
            microseconds[event["name"]] += event["dur"]
    return [(name, calls[name], total / 1000) for name, total in microseconds.most_common()]
