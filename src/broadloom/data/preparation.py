"""From a config to the rows of a run."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from broadloom.config.schema import Config, Objective, Source
from broadloom.data.cache import Cache
from broadloom.data.continuation import Continuation
from broadloom.data.infilling import Infilled, Infilling
from broadloom.data.layouts import PackingRule
from broadloom.data.order import InOrder, Shuffled
from broadloom.data.readers.files import KEYS_OF_FILES, warn_of_idle_keys
from broadloom.data.readers.memory import MemoryRows, RowData
from broadloom.data.rows import RowSet
from broadloom.data.sources import PreparedSource, prepare_blend, prepare_prompts, prepare_source
from broadloom.data.tokens.corpus import CorpusLoader, Progress
from broadloom.data.tokens.store import CachedShard
from broadloom.errors import BroadloomError, ConfigError
from broadloom.spec.huggingface import embedding_rows
from broadloom.spec.objectives import OBJECTIVES
from broadloom.text import Tokenizer

logger = logging.getLogger(__name__)

HELD_OUT = "held_out"


@dataclass(frozen=True)
class PreparedData:
    train: RowSet  # the whole run: step s, from 1, takes rows (s - 1) * batch_size up to s * batch_size
    train_once: RowSet  # every training row once, with the same pair numbers
    validation: dict[str, RowSet]
    train_sources: list[PreparedSource]
    validation_sources: list[PreparedSource]
    continuation: Continuation
    cache: Cache  # which counts as in use while this lives

    def steps(self, batch_size: int) -> int:
        return -(-self.train.length // batch_size)

    @property
    def rows_per_epoch(self) -> int:
        return self.train_once.length

    @property
    def has_chats(self) -> bool:
        return any("chat" in shard.forms for shard in self._tokenised())

    def may_be_read_anew(self, since: float) -> bool:
        """Whether today's reading, rather than a change to the files since that time, can explain other rows.

        This is for a run that an older release began. That one read text alike, and most plain records.
        """
        return any(
            shard.formats != ["text"] and not (shard.is_plain and shard.modified > since) for shard in self._tokenised()
        )

    def _tokenised(self) -> list[CachedShard]:
        return [shard for source in self.train_sources for shard in source.shards if isinstance(shard, CachedShard)]

    @property
    def largest_token(self) -> int:
        sources = self.train_sources + self.validation_sources
        return max((shard.largest_token for source in sources for shard in source.shards), default=0)


def prepare_data(
    config: Config,
    tokenizer: Tokenizer,
    progress: Progress | None = None,
    *,
    train_data: RowData | None = None,
    validation_data: RowData | Mapping[str, RowData] | None = None,
    continuation: Continuation | None = None,
) -> PreparedData:
    """Tokenises whatever the cache lacks. Any number of processes may call this at once, and the work is done once.

    `train_data` and `validation_data` are rows in memory, and take the place of the config's sources. A source whose
    path is the argument's name stands for them, and so gives them `fields` or a `weight`, or mixes them with files.
    """
    config, in_memory = _with_rows(config, train_data, validation_data)
    data = config.data
    _check_settings(config)
    vocab_size = embedding_rows(config.model, tokenizer.vocab_size)
    cache = Cache(data.cache)
    cache.mark_in_use()
    continuation = continuation or Continuation()
    date = data.date or continuation.date
    loader = CorpusLoader(tokenizer, config.objective, cache, vocab_size, progress, in_memory, date)
    names = _validation_names(config)
    infillings = [
        Infilling.of(source.fim, tokenizer, f"data.train.{index}.fim") if source.fim else None
        for index, source in enumerate(data.train)
    ]
    validation_sources, blends = _prepare_sources(config, loader)
    train_sources = [part for blend in blends for part in blend]

    validation: dict[str, RowSet] = {
        name: InOrder([source.layout], data.sequence_length)
        for name, source in zip(names, validation_sources, strict=True)
    }
    if data.validation_share:
        validation[HELD_OUT] = InOrder([one.held_out for one in train_sources if one.held_out], data.sequence_length)
        if not validation[HELD_OUT].length:
            raise ConfigError("data.validation_share", "holds out nothing that can be scored. Raise it, or remove it.")

    once = InOrder([source.layout for source in train_sources], data.sequence_length)
    train = _mixed(config, blends, infillings, continuation.empty_places)
    prepared = PreparedData(train, once, validation, train_sources, validation_sources, continuation, cache)
    if tokenizer.vocab_size <= prepared.largest_token < loader.vocab_size:
        logger.warning(
            f"The data has token {prepared.largest_token}, which the tokenizer lacks. Its end token, id "
            f"{tokenizer.end_token}, still ends generation and the documents of a .bin file with no index. "
            "Set model.tokenizer to the one that made the data."
        )
    return prepared


def evaluation_rows(
    source: Source, tokenizer: Tokenizer, objective: Objective, sequence_length: int, vocab_size: int
) -> RowSet:
    """Rows that hold each of the source's targets once, for a model of `vocab_size` tokens."""
    if source.fim:
        raise BroadloomError(f"{source.path}: text is scored as it is, so it takes no `fim`. Remove it.")
    loader = CorpusLoader(tokenizer, objective, Cache(None), vocab_size)
    rule = PackingRule(sequence_length, paired=OBJECTIVES[objective].rows == "pairs", truncate=False)
    prepared = prepare_source(source, loader, rule)
    if (largest := max(shard.largest_token for shard in prepared.shards)) >= vocab_size:
        raise BroadloomError(
            f"{source.path} has token {largest}, but the model has only {vocab_size}. Tokenise it for this model."
        )
    return InOrder([prepared.layout], sequence_length)


def _prepare_sources(config: Config, loader: CorpusLoader) -> tuple[list[PreparedSource], list[list[PreparedSource]]]:
    """The validation sets, which are small, so a mistake in one shows early. Then each training source's parts."""
    data, rows = config.data, OBJECTIVES[config.objective].rows
    if rows == "prompts":
        validation = [prepare_prompts(source, loader, config) for source in data.validation]
        return validation, [[prepare_prompts(source, loader, config, data.validation_share)] for source in data.train]
    rule = PackingRule(data.sequence_length, paired=rows == "pairs", truncate=data.too_long == "truncate")
    validation = [prepare_source(source, loader, rule) for source in data.validation]
    return validation, [prepare_blend(source, loader, rule, data.validation_share) for source in data.train]


def _mixed(
    config: Config, blends: list[list[PreparedSource]], infillings: list[Infilling | None], empty_places: int
) -> RowSet:
    sources = config.data.train
    sizes = [sum(part.layout.length for part in blend) for blend in blends]
    totals = [source.weight or 1 for source in sources] if any(source.weight for source in sources) else sizes
    parts = [(index, part) for index, blend in enumerate(blends) for part in blend]
    layouts, weights = [part.layout for _, part in parts], [totals[index] * part.weight for index, part in parts]
    length = _run_length(config, sum(sizes), empty_places)
    rows = Shuffled(layouts, config.data.sequence_length, weights, config.seed, length, empty_places)
    for index, part in parts:
        if infillings[index] and (part.unit != "documents" or any(shard.masked for shard in part.shards)):
            raise ConfigError(
                f"data.train.{index}.fim", f"is for plain text, and {part.path} marks what to train. Remove it."
            )
    return Infilled(rows, [infillings[index] for index, _ in parts], config.seed) if any(infillings) else rows


def _with_rows(
    config: Config, train_data: RowData | None, validation_data: RowData | Mapping[str, RowData] | None
) -> tuple[Config, dict[str, MemoryRows]]:
    """The config with a source for each set of rows, and the rows by that source's path."""
    given: dict[str, list[tuple[Source, RowData]]] = {}
    if train_data is not None:
        given["train"] = [(Source(path="train_data"), train_data)]
    if isinstance(validation_data, Mapping):
        sets = validation_data.items()
        given["validation"] = [(Source(path=f"validation_data.{name}", name=str(name)), rows) for name, rows in sets]
    elif validation_data is not None:
        given["validation"] = [(Source(path="validation_data"), validation_data)]

    in_memory: dict[str, MemoryRows] = {}
    for key, pairs in given.items():
        in_memory |= {source.path: MemoryRows(source.path, rows) for source, rows in pairs}
        listed = {source.path for source in getattr(config.data, key)}
        kept = getattr(config.data, key) if listed & in_memory.keys() else ()
        for source in (source for source in kept if source.path in in_memory):
            warn_of_idle_keys(source, "rows in memory", *KEYS_OF_FILES)
        added = (source for source, _ in pairs if source.path not in listed)
        config = config.changed("data", **{key: (*kept, *added)})
    return config, in_memory


def _check_settings(config: Config) -> None:
    """These wait until now, since rows in memory may stand in for the config's sources."""
    if not config.data.train:
        raise ConfigError("data.train", "this is required. Give at least one path.")
    if not config.data.validation and not config.data.validation_share:
        for key in ("evaluate_every", "evaluate_rows"):
            if getattr(config.training, key):
                logger.warning(f"training.{key}: has no effect without data.validation or data.validation_share.")
    if config.data.too_long == "truncate" and (rows := OBJECTIVES[config.objective].rows) in ("text", "pairs"):
        reason = "pretraining keeps every token" if rows == "text" else "a pair is compared whole"
        raise ConfigError("data.too_long", f"`truncate` is for sft and distill, since {reason}. Remove it.")
    if any(source.fim for source in config.data.validation):
        raise ConfigError("data.validation", "text is scored as it is, so it takes no `fim`. Remove it.")


def _validation_names(config: Config) -> list[str]:
    """Each set's given name, else its file's, else its whole path where two files share a name."""
    sources = config.data.validation
    reserved = [HELD_OUT] if config.data.validation_share else []
    short = [source.name or Path(source.path).name for source in sources]
    names = [name if short.count(name) == 1 else one.name or one.path for name, one in zip(short, sources, strict=True)]
    if repeated := [name for name in names if (names + reserved).count(name) > 1]:
        raise ConfigError("data.validation", f"two sets are called `{repeated[0]}`. Give each its own `name`.")
    return names


def _run_length(config: Config, rows_per_epoch: int, empty_places: int) -> int:
    training = config.training
    if training.steps:
        return training.steps * training.batch_size
    return empty_places + math.ceil(Fraction(str(training.epochs or 1)) * rows_per_epoch)
