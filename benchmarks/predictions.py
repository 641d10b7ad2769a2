"""`broadloom plan` against real steps on one GPU: whole runs, and single ranks of large jobs over an emulated link."""

import argparse
import gc
import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from benchmarks.workloads import SHAPES
from broadloom.comm.link import emulated_link
from broadloom.config import Config, load_config
from broadloom.doctor import machine
from broadloom.plan.choice import configured
from broadloom.plan.estimate.hardware import GIB, HARDWARE
from broadloom.plan.estimate.measured import H100_HOST_PASSES
from broadloom.plan.estimate.memory import memory_by_rank
from broadloom.plan.estimate.timing import time_step
from broadloom.plan.forecast import open_job
from broadloom.spec.huggingface import resolve_architecture
from broadloom.training.devices import peak_memory
from broadloom.training.objectives import Task
from broadloom.training.rehearsal import RandomRows, median_seconds, rehearsal_trainer


@dataclass(frozen=True)
class Run:
    shape: str
    sequence_length: int
    batch_size: int
    micro_batch_size: int
    overrides: tuple[str, ...] = ()
    ranks: int = 1
    rank: int = 0
    link_gbs: float = 350
    document: int | None = None  # tokens, if a row holds several

    def config(self, device: str) -> Config:
        sizes = {"batch_size": self.batch_size, "micro_batch_size": self.micro_batch_size}
        config = {
            "output": "unused",
            "model": {"architecture": SHAPES[self.shape]},
            "data": {"train": "unused", "sequence_length": self.sequence_length},
            "training": {
                "steps": 1,
                "device": device,
                "recompute_layers": 0,
                "recompute_activations": False,
                "keep_gathered": 0,
                "cuda_graph": False,
                **sizes,
            },
        }
        return load_config(config, self.overrides)

    def rows(self) -> RandomRows:
        vocabulary = SHAPES[self.shape]["vocab_size"]
        return RandomRows(self.batch_size, 0, self.sequence_length, vocabulary, document=self.document)


PIPELINE = ("parallel={tensor: 8, pipeline: 4, stages_per_rank: 5}",)
OFFLOAD, KEPT = "optimizer.offload=true", ("training.keep_gathered=16", "parallel.reduce_precision=bf16")
RUNS = {
    "1b": Run("1b", 4096, 8, 4),
    "8b, rank 0 of 64": Run("8b", 2048, 64, 1, ("parallel.reduce_precision=bf16",), ranks=64),
    "1b, LoRA, 8 layers recomputed": Run("1b", 4096, 8, 4, ("model.lora={rank: 16}", "training.recompute_layers=8")),
    "8b, 100 GB/s, breadth 2, rank 0 of 16": Run("8b", 2048, 32, 1, ("parallel.breadth=2",), ranks=16, link_gbs=100),
    "1b, DPO, cheap recomputation": Run("1b", 4096, 4, 4, ("objective=dpo", "training.recompute_activations=true")),
    "70b, tensor 8, pipeline 4 x 5, rank 63 of 64": Run("70b", 4096, 8, 1, PIPELINE, ranks=64, rank=63),
    "8b-slice, fp8": Run("8b-slice", 8192, 2, 1, ("training.precision=fp8",)),
    "8b, context 4, rank 0 of 8": Run("8b", 16_384, 2, 1, ("parallel.context=4",), ranks=8),
    "135m": Run("135m", 1024, 60, 60),
    "mistral-7b, rank 0 of 8": Run("mistral-7b", 8192, 8, 1, ranks=8),
    "gemma-1b": Run("gemma-1b", 4096, 8, 4),
    "olmo-slice": Run("olmo-slice", 8192, 2, 1),
    "hybrid-slice": Run("hybrid-slice", 4096, 8, 4),
    "expert-slice": Run("expert-slice", 4096, 16, 4),
    "30b-a3b, expert 8, rank 0 of 16": Run("30b-a3b", 4096, 64, 2, ("parallel.expert=8",), ranks=16),
    "1b, documents of 700 tokens": Run("1b", 4096, 8, 4, document=700),
    "4 layers of 1b, offload": Run("1b", 4096, 8, 4, ("model.architecture.num_hidden_layers=4", OFFLOAD)),
    "8b, 100 GB/s, 16 blocks kept, rank 0 of 64": Run("8b", 2048, 64, 1, KEPT, ranks=64, link_gbs=100),
}


def predict(run: Run, host_passes: float | None = None, host_gbs: float | None = None) -> tuple[float, int]:
    """Seconds and bytes. As in a rehearsal, all traffic shares one link and no other rank is ever late."""
    config = run.config("cuda")
    hardware = replace(HARDWARE["h100"], node_size=run.ranks, node_link_gbs=run.link_gbs)
    host_speed = (host_passes or H100_HOST_PASSES) / H100_HOST_PASSES
    hardware = replace(hardware, host_speed=host_speed, host_gbs=host_gbs or hardware.host_gbs)
    job = configured(open_job(config, resolve_architecture(config.model, None), run.ranks, hardware), hardware)
    if run.document:
        job = replace(job, sample=run.rows().read(0, 1).contents())
    stage = job.grid.coordinates(run.rank)[0]
    return time_step(job, hardware, only=stage).seconds, memory_by_rank(job)[stage].total


def measure(run: Run, steps: int, device: str = "cuda") -> tuple[float, int, float | None, float | None]:
    """Seconds, bytes, and what `doctor` finds of the host and, under offload, of its bus. Hosts differ widely."""
    passes = machine.host_passes(torch.device(device))
    bus = machine.host_gbs(torch.device(device)) if OFFLOAD in run.overrides else None
    gc.collect()
    torch.cuda.empty_cache()
    with emulated_link(run.ranks, run.rank, run.link_gbs):
        trainer, task = rehearsal_trainer(run.config(device), steps=1)
        task = Task(run.rows(), task.objective) if run.document else task
        trainer.step(task, 1, 1e-5)
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        seconds = median_seconds(lambda: trainer.step(task, 1, 1e-5), steps, trainer.world.device)
        trainer.optimizer.wait()
        return seconds, peak_memory(trainer.world.device)["memory_allocated"], passes, bus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", type=int, default=range(len(RUNS)), help="by number; default: all")
    parser.add_argument("--steps", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--output", type=Path, help="write the measurements to this JSON file")
    parser.add_argument("--measured", type=Path, help="run nothing, and take the measurements from this file")
    given = parser.parse_args()
    results = json.loads(given.measured.read_text()) if given.measured else {}
    print("| Run | Step, ms | Planned | Error | Peak, GiB | Planned | Error |\n|---|--:|--:|--:|--:|--:|--:|")
    for name in list(results) or [list(RUNS)[number] for number in given.runs]:
        try:
            seconds, size, *host = results[name] = results.get(name) or measure(RUNS[name], given.steps)
        except Exception as error:
            print(f"{name} failed: {error!r}", flush=True)
            continue
        planned_seconds, planned_size = predict(RUNS[name], *host)
        time = f"{seconds * 1e3:.0f} | {planned_seconds * 1e3:.0f} | {planned_seconds / seconds - 1:+.1%}"
        print(
            f"| {name} | {time} | {size / GIB:.2f} | {planned_size / GIB:.2f} | {planned_size / size - 1:+.1%} |",
            flush=True,
        )
        if given.output:
            given.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
