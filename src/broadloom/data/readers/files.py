"""From the path in a config to the files that it means, in a fixed order."""

import glob
import json
import logging
import os
from pathlib import Path
from typing import Literal

from broadloom.config.schema import Source
from broadloom.data.readers.decoding import DECOMPRESSORS
from broadloom.errors import BroadloomError, suggestion

logger = logging.getLogger(__name__)

Container = Literal["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow", "tokens"]

CONTAINERS: dict[str, Container] = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".bin": "tokens",
    ".idx": "tokens",
    ".fast_llm_dataset": "tokens",
}
FOREIGN_SUFFIXES = {".zip", ".tar", ".tgz", ".7z", ".xlsx", ".xls", ".pdf", ".docx", ".pkl", ".pt", ".npy", ".npz"}
NOTES_ABOUT_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos"}
HUB_PREFIX = "hf:"
KEYS_OF_FILES = ("encoding", "quoted", "split", "subset")  # of a source
FAST_LLM_CONFIG = "fast_llm_config*.yaml"


def content_suffix(path: Path) -> str:
    """The suffix that says what a file holds: `.jsonl` for `a.jsonl.gz`."""
    return (Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def container_of(path: Path) -> Container:
    return CONTAINERS.get(content_suffix(path), "text")


def find_files(source: Source) -> list[Path]:
    """The source's files. A Megatron pair is listed once, by its `.bin`."""
    if source.path.startswith(HUB_PREFIX):
        warn_of_idle_keys(source, "a hub data set", "encoding", "quoted")
        return _download(source)
    path = Path(os.path.expanduser(source.path))  # noqa: PTH111 (Path's own raises on an unknown user)
    if (path / "dataset_dict.json").is_file():
        path = _split_folder(path, source.split or "train")
    elif path.is_dir() and any(path.glob(FAST_LLM_CONFIG)):
        path = _fast_llm_config(path, source.split)
    elif source.split:
        raise BroadloomError(f"{path}: `split` is for hub data sets and saved folders that have splits.")
    if source.subset:
        raise BroadloomError(f"{path}: `subset` is for hub data sets, whose path starts with `{HUB_PREFIX}`.")

    files = _expand(path)
    if not files:
        raise BroadloomError(f"{path}: there are no data files here. Give text, JSON Lines, JSON, CSV or Parquet.")
    for file in files:
        if content_suffix(file) in FOREIGN_SUFFIXES:
            raise BroadloomError(
                f"{file}: {content_suffix(file)} files aren't read. "
                "Unpack or save the data as text, JSON Lines, JSON, CSV or Parquet."
            )
        if not file.is_file():
            raise BroadloomError(f"{file} is missing, or is a pipe or a device. Give a regular file.")
    containers = set(map(container_of, files))
    if containers <= {"parquet", "arrow", "tokens"}:
        warn_of_idle_keys(source, "binary files", "encoding")
    if not containers & {"csv", "tsv"}:
        warn_of_idle_keys(source, "files other than CSV and TSV", "quoted")
    return list(dict.fromkeys(file.with_suffix(".bin") if file.suffix == ".idx" else file for file in files))


def warn_of_idle_keys(source: Source, what: str, *keys: str) -> None:
    for key in keys:
        if getattr(source, key) != Source.model_fields[key].default:
            logger.warning(f"{source.path}: `{key}` has no effect on {what}.")


def _expand(path: Path) -> list[Path]:
    if path.is_dir():
        return _folder_files(path)
    if path.exists():
        return [path]
    if (index := Path(f"{path}.idx")).exists():
        return [index]
    if matches := _glob(str(path)):
        files = {file for match in matches for file in (_folder_files(match) if match.is_dir() else [match])}
        return _only_data(path, sorted(files))
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggestion(path.name, neighbours) or f" A data set on the hub is written `{HUB_PREFIX}owner/name`."
    raise BroadloomError(f"{path}: no such file or folder, and nothing matches it (from {Path.cwd()}).{hint}")


def _glob(pattern: str) -> list[Path]:
    return sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (Path.glob takes in hidden files)


def _folder_files(folder: Path) -> list[Path]:
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return _saved_shards(folder)
    return _only_data(folder, [file for file in _glob(f"{glob.escape(str(folder))}/**") if not file.is_dir()])


def _only_data(path: Path, found: list[Path]) -> list[Path]:
    """Beside records, other files are notes and scripts. Where there are no records, any text is a document."""
    if any(container_of(file) != "text" for file in found):
        kept = [file for file in found if _belongs_to_data_set(file)]
    else:
        kept = [file for file in found if not _is_binary(file)]
    if passed := sorted(set(found) - set(kept)):
        logger.warning("%s: passed over %d files that aren't data, such as %s.", path, len(passed), passed[0].name)
    return kept


def _belongs_to_data_set(file: Path) -> bool:
    is_data = container_of(file) != "text" or content_suffix(file) == ".txt"
    return is_data and file.stem.lower() not in NOTES_ABOUT_DATA


def _is_binary(file: Path) -> bool:
    if content_suffix(file) in FOREIGN_SUFFIXES:
        return True
    if content_suffix(file) == ".txt" or file.suffix.lower() in DECOMPRESSORS or not file.is_file():
        return False
    with file.open("rb") as handle:
        return b"\0" in handle.read(4096)


def _saved_shards(folder: Path) -> list[Path]:
    """The shards of `datasets`' save_to_disk. Other Arrow files beside them are caches of its `map`."""
    try:
        shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return [folder / Path(shard["filename"]).name for shard in shards]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise BroadloomError(f"{folder / 'state.json'} is damaged. Save the data set again.") from None


def _split_folder(folder: Path, split: str) -> Path:
    splits = sorted(state.parent.name for state in folder.glob("*/state.json"))
    if split not in splits:
        raise BroadloomError(f"{folder} has no split `{split}`. Set `split` to one of: {', '.join(splits)}.")
    return folder / split


def _fast_llm_config(folder: Path, split: str | None) -> Path:
    """Its shards hold all splits together, and only these files tell them apart."""
    configs = {file.stem.removeprefix("fast_llm_config").lstrip("_"): file for file in folder.glob(FAST_LLM_CONFIG)}
    for name in [split] if split else ["training", "train", ""]:
        if name in configs:
            return configs[name]
    names = ", ".join(sorted(file.name for file in configs.values()))
    raise BroadloomError(f"{folder} has no split `{split or 'training'}`. Give one of its files: {names}.")


def _download(source: Source) -> list[Path]:
    """Has `datasets` fetch a split into its own cache, as Arrow files."""
    try:
        import datasets
    except ImportError:
        raise BroadloomError(f"{source.path}: hub data sets need `pip install 'broadloom[datasets]'`.") from None
    split = source.split or "train"
    try:
        dataset = datasets.load_dataset(source.path.removeprefix(HUB_PREFIX), source.subset, split=split)
        if "[" in split:  # a slice is only a view of the whole split's files, until it is written to one of its own
            dataset = dataset.flatten_indices()
    except Exception as error:  # the library's own errors and the network's share no narrower base
        raise BroadloomError(f"{source.path}: can't be loaded. Check its name, `subset` and `split`: {error}") from None
    return [Path(file["filename"]) for file in dataset.cache_files]
