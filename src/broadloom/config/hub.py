"""Finds a model's files, given a hub name, a Hugging Face folder, a run folder or a checkpoint."""

import logging
import math
import re
import zlib
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from broadloom.config.jsonfile import read_json
from broadloom.config.schema import Config
from broadloom.errors import BroadloomError

logger = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"
MANIFEST_BYTES = 2**30  # a 70B model sharded over 1,024 ranks has 7 MiB
EXPORT = "model"
RECORD = "broadloom.json"  # marks a folder as our export, and lists the files that the next export may replace
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER, ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter", "adapter_config.json", "adapter_model.safetensors"
SENTENCEPIECE = "tokenizer.model"

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CHECKPOINT_NAME = re.compile(r"step-([0-9]{1,18})")
_SMALL_FILES = ("*.json", "*.jinja", SENTENCEPIECE)
_NEEDED_FILES = (
    *("config.json", "generation_config.json", ADAPTER_CONFIG, WEIGHTS_INDEX),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)


class _NotCachedError(BroadloomError):
    """The hub is out of reach, and the cache lacks a file."""


def model_folder(name: str | Path, weights: bool = False) -> Path:
    """The folder with a model's config.json and tokenizer files. A hub model's weights are fetched only if asked for.

    A run folder stands for its newest checkpoint, or its best if it exported that. Once the checkpoints are gone, it
    stands for its export.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return _inside_run(path) if is_run_folder(path) else _inside_export(path)
    if path.exists():
        raise BroadloomError(f"{name} is a file. Give the model's folder, which holds its config.json.")
    if not _HUB_NAME.fullmatch(str(name)):
        raise BroadloomError(f"{name}: there is no such folder. Give a model's folder, a run folder or a hub name.")
    folder = _small_files(str(name))
    if (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
        _download(str(name), (ADAPTER_WEIGHTS,), revision=folder.name)  # it is small, and says what the adapter is
    elif weights:
        _download(str(name), tuple(weight_files(folder).values() or [WEIGHTS]), revision=folder.name)
    return folder


def fetch_weights(config: Config) -> None:
    """Download those of a run's models that are on the hub."""
    for name in filter(None, (config.model.pretrained, config.distill.teacher if config.distill else None)):
        if is_hub_name(name):
            model_folder(name, weights=True)


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name).exists()


def holds_model(name: str) -> bool:
    """Whether a model or a tokenizer can be found under this name."""
    try:
        return name == "bytes" or Path(name).is_file() or any(model_folder(name).glob("*.json"))
    except BroadloomError:
        return False


def is_adapter_folder(path: Path) -> bool:
    return (path / ADAPTER_CONFIG).is_file() and not any((path / name).exists() for name in (WEIGHTS, WEIGHTS_INDEX))


def is_run_folder(path: Path) -> bool:
    return (path / "config.yaml").is_file() and not (path / "config.json").exists()


def checkpoint_folders(run: Path) -> dict[int, Path]:
    """A run's published checkpoints by step, newest first. They may have been damaged since."""
    matches = ((_CHECKPOINT_NAME.fullmatch(path.name), path) for path in (run / CHECKPOINTS).glob("step-*"))
    return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))


def chosen_checkpoints(run: Path) -> list[Path]:
    """Those that a run folder stands for, the first by preference. Where it exported its best step, none is later."""
    record = read_json(run / EXPORT / RECORD) if (run / EXPORT / RECORD).is_file() else {}
    folders = checkpoint_folders(run)
    newest = record["step"] if record.get("best") and record.get("step") in list(folders) else math.inf
    return [folder for step, folder in folders.items() if step <= newest]


def described_in(run: Path) -> Path | None:
    """The run's checkpoint whose config.json and tokenizer files describe its model."""
    return next(filter(_describes_model, chosen_checkpoints(run)), None)


def weight_files(folder: Path) -> dict[str, str]:
    """The file that holds each weight of a sharded model. Empty if the model isn't sharded."""
    index = folder / WEIGHTS_INDEX
    if not index.exists() or (folder / WEIGHTS).exists():  # transformers prefers the single file too
        return {}
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise BroadloomError(f"{index} has no weight_map. Fetch or save the model again.")
    for weight, file in files.items():
        if not isinstance(file, str) or not is_inside(file) or not file.endswith(".safetensors"):
            raise BroadloomError(f"{index}: {weight} must lie in a .safetensors file of this folder, not in {file!r}.")
    return files


def is_inside(relative: str) -> bool:
    """Whether a name from an index stays in its folder. Links are fine: the hub's cache is made of them."""
    path = PurePosixPath(relative)
    return len(relative) < 256 and not path.is_absolute() and ".." not in path.parts and relative.isprintable()


def _inside_export(folder: Path) -> Path:
    """An export may hold only its adapter."""
    return folder / ADAPTER if is_adapter_folder(folder / ADAPTER) and not (folder / "config.json").exists() else folder


def _inside_run(run: Path) -> Path:
    if newest := described_in(run):
        return newest
    if ((export := _inside_export(run / EXPORT)) / "config.json").is_file() or is_adapter_folder(export):
        return export
    raise BroadloomError(f"The run in {run} has no whole checkpoint. Let it train until it has saved one.")


def _describes_model(checkpoint: Path) -> bool:
    """Whether its config.json and tokenizer files are whole. Whoever reads the weights checks and reports the rest."""
    try:
        files = read_json(checkpoint / MANIFEST, MANIFEST_BYTES)["files"]
        paths = [checkpoint / name for name in files if is_inside(name) and not name.endswith(".safetensors")]
        return all(path.is_file() and zlib.crc32(path.read_bytes()) == files[path.name][1] for path in paths)
    except (BroadloomError, LookupError, TypeError):
        return False


@cache
def _small_files(name: str) -> Path:
    try:
        return _download(name, _SMALL_FILES)
    except _NotCachedError:
        folder = _download(name, _NEEDED_FILES)  # transformers caches no more than it reads
        logger.info(f"The hub is out of reach, so files of {name} that aren't cached will be missing from an export.")
        return folder


@cache
def _download(name: str, patterns: tuple[str, ...], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class SlowOnly(tqdm):
        """Shows no bar off a terminal, or for files that are in the cache already."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 2, "disable": None})

    try:
        files = sorted(set(patterns))
        return Path(snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=SlowOnly))
    except errors.GatedRepoError:
        raise BroadloomError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise BroadloomError(
            f"{name} is neither a folder nor a model on the hub. Check the name; for a private model, `hf auth login`."
        ) from None
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        kind = _NotCachedError if isinstance(error, errors.LocalEntryNotFoundError) else BroadloomError
        raise kind(f"{name} isn't a folder, and fetching it from the hub failed: {cause}") from None
