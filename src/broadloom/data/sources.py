"""Lays one source out in rows, less its held-out share, and says what was lost on the way."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from broadloom.config.schema import Config, Source
from broadloom.data.findings import TOO_LONG, Findings
from broadloom.data.layouts import Layout, Packed, PackingRule, Stream
from broadloom.data.prompts import Prompts, read_prompts
from broadloom.data.spans import Chain, Span
from broadloom.data.tokens.corpus import CorpusLoader
from broadloom.data.tokens.in_place import random_tokens
from broadloom.data.tokens.shards import Shard
from broadloom.data.tokens.store import CachedShard
from broadloom.errors import BroadloomError
from broadloom.spec.objectives import OBJECTIVES

logger = logging.getLogger(__name__)

SAME_WEIGHT = 0.01  # Fast-LLM weights its shards by their tokens, but counts a slice's only roughly


@dataclass(frozen=True)
class PreparedSource:
    path: str
    unit: str  # "documents", "examples", "pairs" or "prompts"
    shards: list[Shard]
    layout: Layout
    held_out: Layout | None
    findings: Findings
    weight: float = 1  # its share of the source in the config


def prepare_source(source: Source, loader: CorpusLoader, rule: PackingRule) -> PreparedSource:
    """Every row once, as validation takes it."""
    return _lay_out(source, _shards(source, loader, rule), loader, rule, share=0.0)


def prepare_blend(source: Source, loader: CorpusLoader, rule: PackingRule, share: float) -> list[PreparedSource]:
    """One part, unless the source weights its shards otherwise than by size. `share` is held out of each."""
    shards = _shards(source, loader, rule)
    parts: list[list[Shard]] = []
    for shard in shards:
        if parts and math.isclose(_density(shard), _density(parts[-1][0]), rel_tol=SAME_WEIGHT):
            parts[-1].append(shard)
        else:
            parts.append([shard])
    if len(parts) < 2:
        return [_lay_out(source, shards, loader, rule, share)]
    total, prepared = sum(shard.weight for shard in shards), []
    for part in parts:
        named = source.model_copy(update={"path": f"{source.path} ({part[0].tokens.path.name})"})
        weight = round(sum(shard.weight for shard in part) / total, 12)
        prepared.append(replace(_lay_out(named, part, loader, rule, share), weight=weight))
    return prepared


def prepare_prompts(source: Source, loader: CorpusLoader, config: Config, share: float = 0.0) -> PreparedSource:
    """The held-out ones are evenly spaced. A completion's last token is only a label, and takes no slot."""
    longest = config.data.sequence_length + 1 - config.grpo.max_new_tokens
    prompts, findings = read_prompts(source, loader, longest, config.grpo.chat)
    count = _held_count(len(prompts), share)
    held = {(2 * number + 1) * len(prompts) // (2 * count) for number in range(count)}
    kept, held_out = (
        Prompts([one for index, one in enumerate(prompts) if (index in held) is side], loader.tokenizer.end_token)
        for side in (False, True)
    )
    _report(source, kept, findings)
    return PreparedSource(source.path, "prompts", [], kept, held_out if share else None, findings)


def _density(shard: Shard) -> float:
    return shard.weight / max(len(shard.tokens), 1)


def _shards(source: Source, loader: CorpusLoader, rule: PackingRule) -> list[Shard]:
    made_up = random_tokens(source, rule.sequence_length, rule.paired, loader.vocab_size)
    return made_up or loader.shards(source, longest=math.inf if rule.truncate else rule.sequence_length)


def _lay_out(
    source: Source, shards: list[Shard], loader: CorpusLoader, rule: PackingRule, share: float
) -> PreparedSource:
    if _holds_examples(shards, loader, source):
        unit = "pairs" if rule.paired else "examples"
        whole = Chain([Span(shard, 0, shard.records) for shard in shards])
        chains = whole.hold_out(_held_count(whole.length, share))
        packed = [Packed(chain, rule, loader.cache, source.path) for chain in chains[: 2 if share else 1]]
        if truncated := sum(layout.truncated for layout in packed):
            logger.warning("%s: cut %d examples down to %d tokens.", source.path, truncated, rule.sequence_length)
        layouts: list[Layout] = list(packed)
    else:
        unit = "documents"
        layouts = [Stream(chain, rule.sequence_length) for chain in _split_stream(shards, share, source)]

    findings = Findings()
    for part in [shard.findings for shard in shards] + [layout.findings for layout in layouts]:
        findings.add(part)
    if TOO_LONG in findings.dropped:
        findings.dropped[rule.too_long] = findings.dropped.pop(TOO_LONG)
    _report(source, layouts[0], findings)
    return PreparedSource(source.path, unit, shards, layouts[0], layouts[1] if share else None, findings)


def _holds_examples(shards: list[Shard], loader: CorpusLoader, source: Source) -> bool:
    if (rows := OBJECTIVES[loader.objective].rows) != "text or answers":
        return rows != "text"
    formats = {format for shard in shards if isinstance(shard, CachedShard) for format in shard.formats}
    if "text" in formats and len(formats) > 1:
        raise BroadloomError(f"{source.path} mixes plain text with other records. List them as separate sources.")
    return bool(formats - {"text", "tokenised"}) or any(shard.masked for shard in shards)


def _held_count(count: int, share: float) -> int:
    return min(max(round(count * share), 1), max(count - 1, 0)) if share else 0


def _split_stream(shards: list[Shard], share: float, source: Source) -> list[Chain]:
    """The tokens to train on and, given a share, those to hold out."""
    tokens = Chain([Span(shard, 0, len(shard.tokens)) for shard in shards])
    if not share:
        return [tokens]
    documents = Chain([Span(shard, 0, shard.documents) for shard in shards])
    if documents.length * share < 1 or not all(span.shard.documents for span in tokens.spans):
        logger.info("%s: holding out its last tokens, since it has too few known documents to share.", source.path)
        return list(tokens.hold_out(_held_count(tokens.length, share), stripes=1))
    return [
        Chain([Span(shard, *shard.borders(np.array([first, last])).tolist()) for shard, first, last in part.spans])
        for part in documents.hold_out(_held_count(documents.length, share))
    ]


def _report(source: Source, layout: Layout, findings: Findings) -> None:
    lines = list(findings.lines(warn_of_reasoning=source.reasoning is None))
    if not layout.length:
        causes = [line for level, line in lines if level >= logging.WARNING]
        raise BroadloomError(" ".join([f"{source.path} has no tokens to train on or to score:", *causes]))
    for level, line in lines:
        logger.log(level, "%s: %s", source.path, line)
