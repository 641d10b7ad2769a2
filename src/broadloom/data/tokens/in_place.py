"""Sources that are tokens already, and so need no cache: token files, and random tokens."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from broadloom.config.schema import Objective, Source
from broadloom.data.cache import digest
from broadloom.data.readers.files import KEYS_OF_FILES, container_of, warn_of_idle_keys
from broadloom.data.tokens import fast_llm
from broadloom.data.tokens.files import open_token_file
from broadloom.data.tokens.shards import DiskArray, Shard, between
from broadloom.errors import BroadloomError
from broadloom.spec.objectives import OBJECTIVES

logger = logging.getLogger(__name__)

RANDOM = "random"
RANDOM_ROWS = 2**16


def open_in_place(
    source: Source, files: list[Path], objective: Objective, vocab_size: int, end_token: int
) -> list[Shard] | None:
    """None if the files hold text or records."""

    def open_shard(path: Path) -> Shard:
        if path.suffix.lower() == ".fast_llm_dataset":
            return fast_llm.open_file(path, vocab_size)
        return open_token_file(path, vocab_size, end_token)

    if len(files) == 1 and (described := fast_llm.read_config(files[0])):
        shards = fast_llm.open_source(described, files[0], open_shard)
    elif not any(container_of(file) == "tokens" for file in files):
        return None
    elif other := next((file for file in files if container_of(file) != "tokens"), None):
        raise BroadloomError(f"{source.path} mixes token files with {other.name}. Narrow it, as in `folder/*.bin`.")
    else:
        shards = [*map(open_shard, files)]

    _refuse_record_settings(source)
    wanted = OBJECTIVES[objective].rows
    for shard in shards:
        if shard.paired and wanted != "pairs":
            raise BroadloomError(f"{shard.tokens.path} holds preference pairs. Use the objective dpo.")
        if not shard.paired and (wanted == "pairs" or (wanted == "answers" and not shard.masked)):
            raise BroadloomError(f"{shard.tokens.path} doesn't mark {wanted}. Use the objective pretrain.")
    if not source.limit:
        return shards
    if not all(shard.documents for shard in shards):
        raise BroadloomError(f"{source.path} has no index of its documents. Remove `limit`, and set `training.steps`.")
    return between(shards, 0, source.limit)


def _refuse_record_settings(source: Source) -> None:
    given = [key for key in ("fields", "ignore", "reasoning") if getattr(source, key)]
    if given or source.format not in (None, "tokenised"):
        raise BroadloomError(f"{source.path} holds tokens, and no records. Remove `{[*given, 'format'][0]}`.")


@dataclass(eq=False, kw_only=True)
class RandomTokens(Shard):
    """Documents of one length. Each token is a hash of its place, so `tokens` gives only their number."""

    length: int
    vocab_size: int

    def borders(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        return documents * self.length

    def starts_between(self, start: int, stop: int) -> NDArray[np.int64]:
        return np.arange((start // self.length + 1) * self.length, stop, self.length)

    def ids(self, start: int, stop: int) -> NDArray[Any]:
        # Philox gives four numbers for each value of its counter.
        numbers = np.random.Philox(key=0, counter=start // 4).random_raw(
            start % 4 + min(stop, len(self.tokens)) - start
        )
        return numbers[start % 4 :] % self.vocab_size


def random_tokens(source: Source, sequence_length: int, paired: bool, vocab_size: int) -> list[Shard] | None:
    """None if the source isn't `random`, or if that is a file's name."""
    if source.path != RANDOM or Path(RANDOM).exists():
        return None
    _refuse_record_settings(source)
    warn_of_idle_keys(source, "random tokens", *KEYS_OF_FILES)
    logger.info("The source `random` gives random tokens, which are good for timing and teach nothing.")
    each = 2 if paired else 1
    documents, length = each * (source.limit or RANDOM_ROWS), sequence_length // each
    shard = RandomTokens(
        tokens=DiskArray(Path(RANDOM), "<u4", documents * length),
        documents=documents,
        paired=paired,
        length=length,
        vocab_size=vocab_size,
        largest_token=0,  # they are drawn from the model's vocabulary, whatever the tokenizer's
        fingerprint=digest([RANDOM, documents, length, vocab_size]),
    )
    return [shard]
