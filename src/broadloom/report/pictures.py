"""The shapes in a run's two drawings: the schedule of a step, and the attention pattern."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from broadloom.config import Config, load_config
from broadloom.config.architecture import Architecture
from broadloom.config.huggingface import architecture_from
from broadloom.config.schema import SparseAttentionConfig
from broadloom.errors import BroadloomError
from broadloom.plan.actions import Kind
from broadloom.plan.feasibility import make_grid
from broadloom.plan.hardware import hardware_of
from broadloom.plan.job import Job
from broadloom.plan.simulator import Span
from broadloom.plan.timing import time_step
from broadloom.report.history import Start

logger = logging.getLogger(__name__)

_MOST_PASSES = 2000  # of a micro-batch through a unit; more bars than this are thinner than a pixel
_MOST_BLOCKS = 128
_MOST_HEADS = 8
_WIDTH = 1000
_LANES = {
    Kind.FORWARD: ("compute", "forward"),
    Kind.BACKWARD: ("compute", "backward"),
    Kind.WEIGHT_GRADIENT: ("compute", "weight-gradient"),
    Kind.GATHER: ("collectives", "gather"),
    Kind.REDUCE: ("collectives", "reduce"),
    Kind.SEND_ACTIVATION: ("sends", "transfer"),
    Kind.SEND_GRADIENT: ("sends", "transfer"),
}


@dataclass(frozen=True)
class Bar:
    kind: str
    start: float
    width: float
    label: str


@dataclass(frozen=True)
class Timeline:
    caption: str
    lanes: dict[str, list[Bar]]
    kinds: list[str]


@dataclass(frozen=True)
class Pattern:
    caption: str
    blocks: int
    heads: dict[str, str]  # an SVG path for each, in units of a block


@dataclass(frozen=True)
class Pictures:
    timeline: Timeline | None = None
    pattern: Pattern | None = None


def draw_pictures(folder: Path, settings: Any, starts: list[Start]) -> Pictures:
    """As of the run's last start. A folder with only metrics gets its plots without them."""
    if not starts or not isinstance(settings, dict):
        return Pictures()
    start = starts[-1]
    try:
        config = load_config(settings, [f"training.{key}={value}" for key, value in start.choices.items()])
        architecture = architecture_from(start.model)
        return Pictures(_timeline(config, architecture, start), _pattern(architecture, config.data.sequence_length))
    except BroadloomError as error:
        logger.warning(f"{folder}: the report leaves out the schedule and the attention pattern: {error}")
        return Pictures()


def _timeline(config: Config, architecture: Architecture, start: Start) -> Timeline:
    grid = make_grid(config.parallel, architecture, start.ranks)
    # The teacher's files may be on another machine.
    job = Job.of(config.model_copy(update={"distill": None}), architecture, grid, "fp32")
    count = len(job.micro_batches)
    shown = min(count, max(2 * grid.pipeline, _MOST_PASSES // len(job.model.units)))
    if shown < count:
        job = replace(job, batch_size=shown * job.micro_batch_size * grid.data)
    hardware = hardware_of(start.device, start.memory_bytes)
    spans = time_step(job, hardware, record=True).spans
    scale = _WIDTH / max(span.end for span in spans)
    lanes: dict[str, list[Bar]] = {}
    for span in sorted(spans, key=lambda span: (span.rank, list(_LANES).index(span.action.kind))):
        lane, kind = _LANES[span.action.kind]
        bar = Bar(kind, round(span.start * scale, 2), round((span.end - span.start) * scale, 2), _label(span, job))
        lanes.setdefault(f"rank {span.rank} {lane}", []).append(bar)
    caption = (
        f"Simulated for {start.ranks} x {start.device}, with a lane for each stream of a pipeline rank. "
        f"Micro-batches: {count}{f', drawn as {shown}' if shown < count else ''}. Point at a bar to see its action."
    )
    return Timeline(caption, lanes, list(dict.fromkeys(bar.kind for bars in lanes.values() for bar in bars)))


def _label(span: Span, job: Job) -> str:
    action = span.action
    unit = {0: "embedding", len(job.model.units) - 1: "head"}.get(action.unit, f"block {action.unit - 1}")
    return f"{action.kind.value}, {unit}" + (f", micro-batch {action.micro_batch}" if action.micro_batch >= 0 else "")


def _pattern(architecture: Architecture, tokens: int) -> Pattern:
    sparse, kv_heads = architecture.sparse, architecture.kv_heads
    caption = "Queries run down and keys across."
    if architecture.windowed_layers:
        caption += f" In {len(architecture.windowed_layers)} layers, a query sees only {architecture.window} tokens."
    if sparse is None:
        return Pattern(f"Dense and causal. {caption}", 1, {"every head": "M0 0V1H1z"})
    blocks = min(-(-tokens // sparse.block), _MOST_BLOCKS)
    heads = range(kv_heads) if kv_heads <= _MOST_HEADS else [*range(_MOST_HEADS - 1), kv_heads - 1]
    caption = f"The first {blocks} blocks of {sparse.block} tokens in a document. {caption}"
    if sparse.dense_layers:
        caption += f" Dense layers: {', '.join(map(str, sparse.dense_layers))}."
    return Pattern(caption, blocks, {f"KV head {head}": _outline(sparse, head, kv_heads, blocks) for head in heads})


def _outline(sparse: SparseAttentionConfig, head: int, kv_heads: int, blocks: int) -> str:
    """One upright bar for each block of keys, from its own queries down to the last that read it."""
    head_step = max(1, sparse.stride // kv_heads) if sparse.head_step is None else sparse.head_step
    is_dense = head >= kv_heads - sparse.dense_heads

    def readers(key: int) -> int:
        in_stripe = (key + head * head_step + sparse.offset) % sparse.stride == 0
        forever = is_dense or in_stripe or key < sparse.sink_blocks
        return blocks - key if forever else min(sparse.local_blocks, blocks - key)

    return "".join(f"M{key} {key}h1v{readers(key)}h-1z" for key in range(blocks))
