"""Data that Fast-LLM has prepared, read where it lies: its files, and the YAML that slices and blends them."""

import bisect
import json
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from broadloom.config.document import read_yaml
from broadloom.data.cache import digest
from broadloom.data.readers.files import FAST_LLM_CONFIG
from broadloom.data.tokens.files import TokenFile, damaged, sample, sampled_hash
from broadloom.data.tokens.shards import DiskArray, Shard, between
from broadloom.errors import BroadloomError

MAGIC = b"fast_llm_prepared_dataset"
LARGEST_INDEX = 2**20  # bytes of JSON
TOKEN_TYPES = {"int16": "<i2", "int32": "<i4", "int64": "<i8", "uint8": "u1", "int8": "i1", "uint16": "<u2"}
SPAN_SECTIONS = ("loss_masking_spans", "chosen_spans", "rejected_spans")
SOURCE_TYPES = ("memmap", "blended", "concatenated", "slice", "file")
DEEPEST_SOURCE = 32


class Spans(NamedTuple):
    bounds: DiskArray  # where each span starts and ends in its document
    firsts: DiskArray  # each document's first span, then the number of spans

    def covered(self, first: int, starts: NDArray[np.int64], size: int) -> NDArray[np.bool_]:
        """Which of `size` tokens lie in a span, given where among them the documents from `first` on start and end."""
        inside, firsts = np.zeros(size, np.bool_), self.firsts[first : first + len(starts)].astype(np.int64)
        if (np.diff(firsts) < 0).any() or firsts[0] < 0 or 2 * firsts[-1] > len(self.bounds):
            raise damaged(self.firsts.path, "its spans are out of order")
        owners = np.repeat(np.arange(len(starts) - 1), np.diff(firsts))
        bounds = self.bounds[2 * firsts[0] : 2 * firsts[-1]].reshape(-1, 2).clip(0) + starts[owners, None]
        for start, stop in np.minimum(bounds, starts[owners + 1, None]).clip(0, size).tolist():
            inside[start:stop] = True
        return inside


@dataclass(eq=False, kw_only=True)
class FastLlmFile(TokenFile):
    """One of its documents may hold a pair, as a prompt with the chosen answer and then with the rejected one."""

    offsets: DiskArray  # of its own documents
    untrained: Spans | None
    answers: tuple[Spans, Spans] | None

    def borders(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        if not self.answers:
            return self.offsets[documents].clip(0, len(self.tokens))
        pairs, is_rejected = np.divmod(documents, 2)
        chosen_ends = self.answers[0].bounds[np.where(is_rejected, 2 * pairs + 1, 0)]
        return (self.offsets[pairs] + is_rejected * chosen_ends).clip(0, len(self.tokens))

    def starts_between(self, start: int, stop: int) -> NDArray[np.int64]:
        each = 2 if self.answers else 1
        first, last = self._documents_over(start, stop)
        starts = self.borders(np.arange(each * first, each * last))
        return starts[(starts > start) & (starts < stop)]

    def targets(self, start: int, stop: int) -> NDArray[np.bool_]:
        first, last = self._documents_over(start, stop)
        place = (first, self.offsets[first : last + 1] - start, stop - start)
        trained = ~self.untrained.covered(*place) if self.untrained else super().targets(start, stop)
        return (
            trained & (self.answers[0].covered(*place) | self.answers[1].covered(*place)) if self.answers else trained
        )

    def _documents_over(self, start: int, stop: int) -> tuple[int, int]:
        # The arrays aren't aligned, so numpy's own search would first copy them whole.
        offsets = self.offsets[:]
        first, last = bisect.bisect_right(offsets, start) - 1, min(bisect.bisect_left(offsets, stop), len(offsets) - 1)
        if (np.diff(offsets[first : last + 1]) < 0).any():
            raise damaged(self.offsets.path, "its documents are out of order")
        return first, max(first, last)


def open_file(path: Path, vocab_size: int) -> FastLlmFile:
    try:
        return _open(path, _read_index(path), vocab_size)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, struct.error):
        raise damaged(path, "the index at its end is missing, or doesn't fit the file") from None


def _read_index(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise BroadloomError(f"{path} doesn't start as Fast-LLM's prepared data does. Is this the right file?")
        file.seek(min(*struct.unpack(">Q", file.read(8)), path.stat().st_size))
        return json.loads(file.read(min(*struct.unpack(">I", file.read(4)), LARGEST_INDEX)))


def _open(path: Path, index: dict[str, Any], vocab_size: int) -> FastLlmFile:
    sections = {name: part for name, part in index.items() if isinstance(part, dict) and "begin" in part}
    if others := sorted(sections.keys() - {"tokens", *SPAN_SECTIONS}):
        raise BroadloomError(f"{path} holds {others[0]}, and only text can be trained. Prepare it without them.")
    part = index if index["type"] == "token" else sections["tokens"]
    count = part["num_documents"]
    tokens, offsets = _arrays(
        path, part, "token", (TOKEN_TYPES[part["data_type"]], part["num_tokens"]), ("<i8", count + 1)
    )
    if not len(tokens):
        raise BroadloomError(f"{path} holds no tokens. Prepare it again, or leave it out.")
    if offsets[0] or offsets[-1] != len(tokens):
        raise damaged(path, "its documents don't cover its tokens")
    spans = {
        name: Spans(*_arrays(path, part, "range", ("<i4", 2 * part["num_ranges"]), ("<i4", count + 1)))
        for name, part in sections.items()
        if name != "tokens"
    }
    untrained, chosen, rejected = map(spans.get, SPAN_SECTIONS)
    if (chosen or rejected) and not all(one and len(one.bounds) == 2 * count for one in (chosen, rejected)):
        raise BroadloomError(f"{path}: each document needs one chosen span and one rejected span. Prepare it again.")
    return FastLlmFile(
        tokens=tokens,
        offsets=offsets,
        untrained=untrained,
        answers=(chosen, rejected) if chosen and rejected else None,
        paired=bool(chosen),
        masked=bool(spans),
        documents=count * (2 if chosen else 1),
        vocab_size=vocab_size,
        largest_token=int(sample(tokens).max()),
        fingerprint=digest(
            [*map(sampled_hash, [tokens, offsets, *(array for one in spans.values() for array in one)])]
        ),
    )


def _arrays(path: Path, section: dict[str, Any], marker: str, *shapes: tuple[str, int]) -> list[DiskArray]:
    """The arrays that lie end to end between a section's two markers."""
    opening, closing = f"{marker} begin".encode(), f"{marker} end".encode()
    arrays, offset = [], section["begin"] + len(opening)
    for dtype, length in shapes:
        arrays.append(DiskArray(path, dtype, length, offset))
        offset = arrays[-1].end
    with path.open("rb") as file:
        fits = 0 <= section["begin"] < offset == section["end"] - len(closing) < path.stat().st_size
        markers = fits and [
            os.pread(file.fileno(), len(text), at) for text, at in ((opening, section["begin"]), (closing, offset))
        ]
    if markers != [opening, closing] or min(length for _, length in shapes) < 0:
        raise ValueError(marker)
    return arrays


def read_config(path: Path) -> dict[str, Any] | None:
    """The source that a YAML file describes. None for another file, which is then text like any other."""
    is_named = path.match(FAST_LLM_CONFIG)
    try:
        value = read_yaml(path).value if is_named or path.suffix in (".yaml", ".yml") else None
    except BroadloomError:
        if is_named:
            raise
        return None
    source = value.get("config", value) if isinstance(value, dict) else None
    if isinstance(source, dict) and (is_named or source.get("type") in SOURCE_TYPES):
        return source
    if is_named:
        raise BroadloomError(f"{path} doesn't describe a Fast-LLM data set. Is this the right file?")
    return None


def open_source(source: Any, config: Path, open_shard: Callable[[Path], Shard], depth: int = 0) -> list[Shard]:
    """The shards of a source in the file `config`, with weights that add up to 1."""

    def inner(source: Any, config: Path = config) -> list[Shard]:
        return open_source(source, config, open_shard, depth + 1)

    if depth > DEEPEST_SOURCE:
        raise BroadloomError(f"{config}: its sources are nested too deeply, or the file includes itself.")
    kind = source.get("type") if isinstance(source, dict) else None
    try:
        if kind == "memmap":
            path = config.parent / source["path"]
            return _by_size(
                [open_shard(path if path.suffix == ".fast_llm_dataset" or path.is_file() else Path(f"{path}.bin"))]
            )
        if kind == "file":
            path = config.parent / source["path"]
            value = read_yaml(path).value
            return inner(value.get("config", value), path)
        if kind == "concatenated":
            return _by_size([shard for part in source["datasets"] for shard in inner(part)])
        if kind == "slice":
            return _sliced(inner(source["dataset"]), float(source.get("begin", 0)), float(source.get("end", 1)))
        if kind == "blended":
            return _blended([inner(part) for part in source["datasets"]], [*map(float, source["weights"])])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise BroadloomError(f"{config}: a `{kind}` source lacks a key or has a wrong value ({error}).") from None
    remedy = {"fim": " Set the source's `fim` in its place.", "random": " Add `random` to data.train in its place."}
    raise BroadloomError(
        f"{config}: a source has the type {kind}, and these can be read: {', '.join(SOURCE_TYPES)}."
        + remedy.get(str(kind), "")
    )


def _by_size(shards: list[Shard]) -> list[Shard]:
    total = sum(len(shard.tokens) for shard in shards) or 1
    for shard in shards:
        shard.weight = len(shard.tokens) / total
    return shards


def _sliced(shards: list[Shard], begin: float, end: float) -> list[Shard]:
    if not 0 <= begin <= end <= 1:
        raise ValueError("begin and end are shares from 0 to 1")
    records = sum(shard.records for shard in shards)
    return _by_size(between(shards, round(begin * records), round(end * records)))


def _blended(parts: list[list[Shard]], weights: list[float]) -> list[Shard]:
    if len(parts) != len(weights) or not (min(weights) >= 0 and 0 < sum(weights) < float("inf")):
        raise ValueError("each of its datasets needs a weight")
    for part, weight in zip(parts, weights, strict=True):
        for shard in part:
            shard.weight *= weight / sum(weights)
    return [shard for part in parts for shard in part if shard.weight]
