"""The hardware that `broadloom doctor --json` measured, in place of a table's figures."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from broadloom.config.jsonfile import first_problem, read_json
from broadloom.errors import BroadloomError
from broadloom.plan.estimate.hardware import GIB, Hardware, hardware_of

# What doctor finds on the H100 whose kernel times the planner has.
H100_MATMUL_TFLOPS, H100_MEMORY_GBS, H100_HOST_PASSES = 692.0, 2988.0, 5013.0

Figure = Annotated[float, Field(gt=1e-9, lt=1e9)]


class _Rates(BaseModel):
    matmul_tflops: Figure
    memory_gbs: Figure
    host_gbs: Figure | None = None
    host_passes: Figure = H100_HOST_PASSES
    node_link_gbs: Figure | None = None
    network_gbs: Figure | None = None


class _Rank(BaseModel):
    node: str
    device: str
    memory_gib: Figure
    kernels: dict[str, str]
    rates: _Rates


class _Findings(BaseModel):
    format_version: Literal[1]
    ranks: Annotated[list[_Rank], Field(min_length=1)]
    job: dict[str, Figure]


def measured_hardware(path: Path) -> Hardware:
    """A step waits for its slowest rank, so each figure is the lowest of any. What wasn't measured stays assumed."""
    try:
        findings = _Findings.model_validate(read_json(path))
    except ValidationError as errors:
        problem = first_problem(errors)
        raise BroadloomError(f"{path} isn't what `doctor --json` prints ({problem}). Run that again.") from None
    ranks, device = findings.ranks, findings.ranks[0].device
    if device == "cpu":
        raise BroadloomError(f"{path} was measured on a CPU, and the planner predicts only GPUs. Give --gpu instead.")
    each = [rank.rates.model_dump(exclude_none=True) for rank in ranks]
    rates = {name: min(one[name] for one in each if name in one) for name in set().union(*each)}
    hardware = hardware_of(device, int(min(rank.memory_gib for rank in ranks) * GIB))
    nodes = Counter(rank.node for rank in ranks)
    return replace(
        hardware,
        name=device,
        kernels="doctor",
        has_fp8=ranks[0].kernels.get("FP8") == "yes",
        fp32_slowdown=1 if ranks[0].kernels.get("Default precision") == "fp32" else hardware.fp32_slowdown,
        matmul_speed=rates["matmul_tflops"] / H100_MATMUL_TFLOPS,
        memory_speed=rates["memory_gbs"] / H100_MEMORY_GBS,
        host_gbs=rates.get("host_gbs", hardware.host_gbs),
        host_speed=rates["host_passes"] / H100_HOST_PASSES,
        node_link_gbs=rates.get("node_link_gbs", hardware.node_link_gbs),
        network_gbs=rates.get("network_gbs", hardware.network_gbs),
        latency_us=findings.job.get("latency_us", hardware.latency_us) if len(nodes) == 1 else hardware.latency_us,
        node_size=min(nodes.values()) if len(nodes) > 1 else max(len(ranks), hardware.node_size),
    )
