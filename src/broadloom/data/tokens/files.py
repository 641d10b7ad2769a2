"""Megatron and nanoGPT token files, read where they lie. Opening one takes the same short time at any size."""

import bisect
import hashlib
import logging
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from broadloom.data.cache import digest
from broadloom.data.tokens.shards import DiskArray, Shard
from broadloom.errors import BroadloomError

logger = logging.getLogger(__name__)

MEGATRON_HEADER = struct.Struct("<9sQBQQ")
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LLMC_HEADER_BYTES = 1024
LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by magic number: GPT-2's files, and Llama 3's
SMALL_ARRAY = 2**22
SAMPLES, SAMPLE_LENGTH = 16, 2**13


@dataclass(eq=False, kw_only=True)
class TokenFile(Shard):
    """Only samples of it were seen on opening, so its ids are checked as they are read."""

    vocab_size: int

    def ids(self, start: int, stop: int) -> NDArray[Any]:
        ids = self.tokens[start:stop]
        if ids.min() < 0 or ids.max() >= self.vocab_size:
            at = int(np.argmax((ids < 0) | (ids >= self.vocab_size)))
            raise BroadloomError(
                f"{self.tokens.path}: token {start + at:,} has the id {ids[at]}, outside the vocabulary of "
                f"{self.vocab_size:,}. Set `model.tokenizer` to the tokenizer that made the file."
            )
        return ids


@dataclass(eq=False, kw_only=True)
class MegatronFile(TokenFile):
    pointers: DiskArray  # each sequence's first byte
    first_sequences: DiskArray  # of each document, then the number of sequences

    def borders(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        sequences = self.first_sequences[documents]
        starts = self.pointers[sequences.clip(0, len(self.pointers) - 1)] // np.dtype(self.tokens.dtype).itemsize
        return np.where(sequences < len(self.pointers), starts, len(self.tokens)).clip(0, len(self.tokens))

    def starts_between(self, start: int, stop: int) -> NDArray[np.int64]:
        # The index's arrays aren't aligned, so numpy's own search would first copy them whole.
        width = np.dtype(self.tokens.dtype).itemsize
        first, last = (
            bisect.bisect_left(self.first_sequences[:], bisect.bisect_left(self.pointers[:], token * width))
            for token in (start + 1, stop)
        )
        starts = self.borders(np.arange(first, last))
        if ((starts <= start) | (starts >= stop)).any():
            raise damaged(self.pointers.path, "its documents are out of order")
        return starts


@dataclass(eq=False, kw_only=True)
class BareFile(TokenFile):
    """With no index, a document is what lies between two end tokens."""

    end_token: int

    def borders(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        return documents[:0]

    def starts_between(self, start: int, stop: int) -> NDArray[np.int64]:
        return np.flatnonzero(self.tokens[start : stop - 1] == self.end_token) + start + 1


def open_token_file(path: Path, vocab_size: int, end_token: int) -> TokenFile:
    if path.suffix.lower() != ".bin":
        raise BroadloomError(f"{path}: token files are read in place, so they can't be compressed. Unpack it first.")
    if not path.is_file():
        raise BroadloomError(f"{path} is missing. A Megatron data set is a .bin and an .idx with the same stem.")
    if not path.stat().st_size:
        raise BroadloomError(f"{path} is empty. Write the token file again.")
    if path.with_suffix(".idx").exists():
        return _open_megatron(path, vocab_size)
    return _open_bare(path, vocab_size, end_token)


def _open_megatron(path: Path, vocab_size: int) -> MegatronFile:
    index = path.with_suffix(".idx")
    magic, version, code, sequences, borders = MEGATRON_HEADER.unpack(_head(index, MEGATRON_HEADER.size))
    if magic != MEGATRON_MAGIC or version != 1 or code not in MEGATRON_TYPES:
        raise damaged(index, "it isn't a Megatron index of version 1 with whole-number tokens")
    lengths = DiskArray(index, "<i4", sequences, MEGATRON_HEADER.size)
    pointers = DiskArray(index, "<i8", sequences, lengths.end)
    first_sequences = DiskArray(index, "<i8", borders, pointers.end)
    if first_sequences.end > index.stat().st_size or not sequences or borders < 2:
        raise damaged(index, f"it is empty, or too short for its {sequences:,} sequences")

    width = np.dtype(MEGATRON_TYPES[code]).itemsize
    tokens = DiskArray(path, MEGATRON_TYPES[code], path.stat().st_size // width)
    if (end := int(pointers[-1]) + int(lengths[-1]) * width) != path.stat().st_size:
        raise damaged(path, f"it has {path.stat().st_size:,} bytes, and its index describes {end:,}")
    some = np.linspace(0, sequences - 1, min(sequences, 256), endpoint=False, dtype=np.int64)[: sequences - 1]
    if pointers[0] or (pointers[some + 1] - pointers[some] != lengths[some].astype(np.int64) * width).any():
        raise damaged(index, "its sequences don't follow one another")
    if first_sequences[0] or first_sequences[-1] != sequences:
        raise damaged(index, "its documents don't cover its sequences")
    return MegatronFile(
        tokens=tokens,
        pointers=pointers,
        first_sequences=first_sequences,
        documents=borders - 1,
        vocab_size=vocab_size,
        largest_token=int(sample(tokens).max()),
        fingerprint=digest([sampled_hash(array) for array in (tokens, pointers, first_sequences)]),
    )


def _open_bare(path: Path, vocab_size: int, end_token: int) -> BareFile:
    size = path.stat().st_size
    magic, _, count = struct.unpack("<III", _head(path, 12))
    if magic in LLMC_TYPES:
        tokens = DiskArray(path, LLMC_TYPES[magic], count, LLMC_HEADER_BYTES)
    else:
        tokens = DiskArray(path, "<u2", size // 2)
    if tokens.end != size or not len(tokens):
        raise damaged(path, f"its {size:,} bytes don't make {len(tokens):,} tokens of type {np.dtype(tokens.dtype)}")
    seen = sample(tokens)
    if end_token not in seen:
        logger.warning("%s: the end token, id %d, wasn't seen, so its documents may run together.", path, end_token)
    return BareFile(
        tokens=tokens,
        end_token=end_token,
        documents=0,
        vocab_size=vocab_size,
        largest_token=int(seen.max()),
        fingerprint=digest([sampled_hash(tokens), end_token]),
    )


def _head(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size).ljust(size, b"\0")


def sample(array: DiskArray) -> NDArray[Any]:
    """All of a small array, and evenly spaced stretches of a large one."""
    if len(array) <= SMALL_ARRAY:
        return array[:]
    starts = (index * (len(array) - SAMPLE_LENGTH) // (SAMPLES - 1) for index in range(SAMPLES))
    width = np.dtype(array.dtype).itemsize
    return np.concatenate(
        [np.fromfile(array.path, array.dtype, SAMPLE_LENGTH, offset=array.offset + start * width) for start in starts]
    )


def sampled_hash(array: DiskArray) -> str:
    return f"{len(array)}:{hashlib.sha256(sample(array).tobytes()).hexdigest()}"


def damaged(path: Path, problem: str) -> BroadloomError:
    return BroadloomError(f"{path} is cut off or damaged: {problem}. Copy or write it again.")
