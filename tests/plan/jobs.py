"""Models and schedules for the planner's tests."""

from dataclasses import replace

from broadloom.config import load_config
from broadloom.config.schema import ParallelConfig
from broadloom.plan import build_schedule, make_grid, place
from broadloom.plan.job import Job
from broadloom.spec.architecture import Architecture
from broadloom.spec.parameters import declare_units

TINY = Architecture("llama", 64, 32, 64, layers=4, heads=4, kv_heads=2, head_dim=8)
LLAMA_1B = Architecture("llama", 128_256, 2048, 8192, layers=16, heads=32, kv_heads=8, head_dim=64, tied=True)
LLAMA_8B = Architecture("llama", 128_256, 4096, 14336, layers=32, heads=32, kv_heads=8, head_dim=128)
LLAMA_70B = replace(LLAMA_8B, hidden_size=8192, intermediate_size=28672, layers=80, heads=64)


def scheduled(architecture=TINY, micro_batches=1, data=2, training=True, recompute=0, lora=None, freeze=(), **keys):
    parallel = ParallelConfig(**keys)
    units = declare_units(architecture, lora, freeze)
    grid = make_grid(parallel, architecture, data * parallel.pipeline)
    placement = place(architecture, units, parallel, grid, 64, recompute)
    return build_schedule(placement, units, parallel, grid, micro_batches, training), units


def job_of(architecture, *overrides, ranks=1, length=4096):
    config = {
        "output": "unused",
        "model": {"architecture": {"model_type": "llama"}},
        "data": {"train": "unused", "sequence_length": length},
        "training": {"steps": 1000},
    }
    config = load_config(config, overrides)
    return Job.of(config, architecture, make_grid(config.parallel, architecture, ranks), "bf16")
