"""Models and schedules for the planner's tests."""

from broadloom.config import load_config
from broadloom.config.schema import ParallelConfig
from broadloom.plan.job import Job
from broadloom.plan.layout.feasibility import make_grid
from broadloom.plan.layout.placement import place
from broadloom.plan.schedule.build import build_schedule
from broadloom.spec.huggingface import architecture_from
from broadloom.spec.units import declare_units


def llama(vocabulary, hidden, intermediate, layers, heads, kv_heads, head_dim, **keys):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate, "head_dim": head_dim}
    counts = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return architecture_from({"model_type": "llama"} | sizes | counts | keys)


def changed(architecture, **keys):
    return architecture_from(architecture.settings | keys)


TINY = llama(64, 32, 64, layers=4, heads=4, kv_heads=2, head_dim=8)
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LLAMA_1B = llama(128_256, 2048, 8192, layers=16, heads=32, kv_heads=8, head_dim=64, tie_word_embeddings=True)
LLAMA_8B = llama(128_256, 4096, 14336, layers=32, heads=32, kv_heads=8, head_dim=128)
LLAMA_70B = llama(128_256, 8192, 28672, layers=80, heads=64, kv_heads=8, head_dim=128)


def scheduled(architecture=TINY, micro_batches=1, data=2, training=True, recompute=0, lora=None, freeze=(), **keys):
    parallel = ParallelConfig(**keys)
    units = declare_units(architecture, lora, freeze)
    grid = make_grid(parallel, architecture, data * parallel.pipeline)
    placement = place(units, parallel, grid, 64, recompute)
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
