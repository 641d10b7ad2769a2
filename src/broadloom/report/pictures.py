"""The shapes in a run's two drawings: the schedule of a step, and the attention pattern."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from broadloom.config import Config, load_config
from broadloom.config.schema import SparseAttentionConfig
from broadloom.errors import BroadloomError
from broadloom.plan.estimate.hardware import hardware_of
from broadloom.plan.estimate.timeline import Bar, make_timeline
from broadloom.plan.job import Job
from broadloom.plan.layout.feasibility import make_grid
from broadloom.report.history import Start
from broadloom.spec.architecture import Architecture, from_outline
from broadloom.spec.huggingface import architecture_from
from broadloom.spec.layers import Attention

logger = logging.getLogger(__name__)

_MOST_BLOCKS = 128
_MOST_HEADS = 8
_WIDTH = 1000


@dataclass(frozen=True)
class Box:
    kind: str
    start: float
    width: float
    label: str


@dataclass(frozen=True)
class Schedule:
    caption: str
    lanes: dict[str, list[Box]]
    kinds: list[str]


@dataclass(frozen=True)
class Pattern:
    caption: str
    blocks: int
    heads: dict[str, str]  # an SVG path for each, in units of a block


@dataclass(frozen=True)
class Pictures:
    schedule: Schedule | None = None
    pattern: Pattern | None = None


def draw_pictures(folder: Path, settings: Any, starts: list[Start]) -> Pictures:
    """As of the run's last start. A folder with only metrics gets its plots without them."""
    if not starts or not isinstance(settings, dict):
        return Pictures()
    start = starts[-1]
    try:
        config = load_config(settings, [f"training.{key}={value}" for key, value in start.choices.items()])
        architecture = from_outline(start.outline) if start.outline else architecture_from(start.model)
        pattern = _pattern(architecture, config.data.sequence_length)
        return Pictures(_schedule(config, architecture, start), pattern)
    except (BroadloomError, ValueError, LookupError) as error:
        logger.warning(f"{folder}: the report leaves out the schedule and the attention pattern: {error}")
        return Pictures()


def _schedule(config: Config, architecture: Architecture, start: Start) -> Schedule:
    grid = make_grid(config.parallel, architecture, start.ranks)
    job = Job.of(config, architecture, grid, "fp32")  # with no teacher, whose files may be on another machine
    timeline = make_timeline(job, hardware_of(start.device, start.memory_bytes))
    scale, lanes = _WIDTH / timeline.seconds, defaultdict(list)
    for bar in timeline.bars:
        kind = "transfer" if bar.stream in ("experts", "transfers") else bar.kind.replace(" ", "-")
        box = Box(kind, round(bar.start * scale, 2), round((bar.end - bar.start) * scale, 2), _label(bar, job))
        lanes[f"rank {bar.rank} {bar.stream}"].append(box)
    count, shown = len(job.micro_batches), timeline.micro_batches
    caption = (
        f"Simulated for {start.ranks} x {start.device}, with a lane for each stream of a pipeline rank. "
        f"Micro-batches: {count}{f', drawn as {shown}' if shown < count else ''}. Point at a bar to see its work."
    )
    return Schedule(caption, dict(lanes), list(dict.fromkeys(box.kind for boxes in lanes.values() for box in boxes)))


def _label(bar: Bar, job: Job) -> str:
    ends = {0: "embedding", len(job.units) - 1: "head"}
    units = " to ".join(ends.get(unit, f"block {unit - 1}") for unit in dict.fromkeys((bar.units[0], bar.units[-1])))
    return f"{bar.kind}, {units}" + ("" if bar.micro_batch is None else f", micro-batch {bar.micro_batch}")


def _pattern(architecture: Architecture, tokens: int) -> Pattern | None:
    sparse, layers = architecture.sparse, [each for block in architecture.blocks for each in block.find(Attention)]
    if not layers:
        return None
    kv_heads = max((layer.kv_heads for layer in layers if layer.sparse), default=0)
    caption = "Queries run down and keys across."
    for window, count in Counter(layer.window for layer in layers if layer.window).items():
        caption += f" In {count} layers, a query sees only {window} tokens."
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
    is_dense = head >= kv_heads - sparse.dense_heads

    def readers(key: int) -> int:
        forever = is_dense or sparse.keeps(key, head, kv_heads)
        return blocks - key if forever else min(sparse.local_blocks, blocks - key)

    return "".join(f"M{key} {key}h1v{readers(key)}h-1z" for key in range(blocks))
