"""Lays one source out in rows, less its held-out share, and says what was lost on the way."""

import logging
from dataclasses import dataclass

import numpy as np

from broadloom.config.schema import Source
from broadloom.data.layouts import Layout, Packed, PackingRule, Stream
from broadloom.data.spans import Chain, Span
from broadloom.data.tokens.corpus import CorpusLoader
from broadloom.data.tokens.shards import Dropped, Shard, add_dropped
from broadloom.data.tokens.store import CachedShard
from broadloom.errors import BroadloomError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedSource:
    path: str
    unit: str  # "documents", "examples" or "pairs"
    shards: list[Shard]
    layout: Layout
    held_out: Layout | None
    dropped: dict[str, Dropped]  # by reason


def prepare_source(source: Source, loader: CorpusLoader, rule: PackingRule, share: float = 0.0) -> PreparedSource:
    shards = loader.shards(source)
    if _holds_examples(shards, loader, source):
        unit = "pairs" if rule.paired else "examples"
        whole = Chain([Span(shard, 0, shard.documents // (2 if rule.paired else 1)) for shard in shards])
        chains = whole.hold_out(_held_count(whole, share))
        packed = [Packed(chain, rule, loader.cache) for chain in chains[: 2 if share else 1]]
        if truncated := sum(layout.truncated for layout in packed):
            logger.warning("%s: cut %d examples down to %d tokens.", source.path, truncated, rule.sequence_length)
        layouts: list[Layout] = list(packed)
    else:
        unit = "documents"
        layouts = [Stream(chain, rule.sequence_length) for chain in _split_stream(shards, share, source)]

    dropped: dict[str, Dropped] = {}
    for counts in [shard.dropped for shard in shards] + [layout.dropped for layout in layouts]:
        for reason, more in counts.items():
            add_dropped(dropped, reason, more)
    _report(source, layouts[0], dropped)
    return PreparedSource(source.path, unit, shards, layouts[0], layouts[1] if share else None, dropped)


def _holds_examples(shards: list[Shard], loader: CorpusLoader, source: Source) -> bool:
    if loader.objective != "distill":
        return loader.objective != "pretrain"
    shapes = {shape for shard in shards if isinstance(shard, CachedShard) for shape in shard.shapes}
    if "text" in shapes and len(shapes) > 1:
        raise BroadloomError(f"{source.path} mixes plain text with other records. List them as separate sources.")
    return bool(shapes - {"text", "tokenised"}) or any(shard.targets is not None for shard in shards)


def _held_count(whole: Chain, share: float) -> int:
    return min(max(round(whole.length * share), 1), max(whole.length - 1, 0)) if share else 0


def _split_stream(shards: list[Shard], share: float, source: Source) -> list[Chain]:
    """The tokens to train on and, given a share, those to hold out."""
    tokens = Chain([Span(shard, 0, len(shard.tokens)) for shard in shards])
    if not share:
        return [tokens]
    documents = Chain([Span(shard, 0, shard.documents) for shard in shards])
    if documents.length * share < 1 or not all(span.shard.documents for span in tokens.spans):
        logger.info("%s: holding out its last tokens, since it has too few known documents to share.", source.path)
        return list(tokens.hold_out(_held_count(tokens, share), stripes=1))
    return [
        Chain([Span(shard, *shard.borders(np.array([first, last])).tolist()) for shard, first, last in part.spans])
        for part in documents.hold_out(_held_count(documents, share))
    ]


def _report(source: Source, layout: Layout, dropped: dict[str, Dropped]) -> None:
    lines = [lost.describe(reason) for reason, lost in dropped.items()]
    if not layout.length:
        raise BroadloomError(" ".join([f"{source.path} has no tokens to train on or to score:", *lines]))
    for line in lines:
        logger.warning("%s: %s", source.path, line)
