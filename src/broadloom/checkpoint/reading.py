"""Finds a whole checkpoint, and reads any box out of it, whatever layout wrote it."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from broadloom.checkpoint.manifest import Content, DamageError, file_name, read_manifest, tensor_name
from broadloom.comm.agreement import on_every_rank, on_first_rank
from broadloom.comm.group import ALONE, Group
from broadloom.config.hub import MANIFEST, WEIGHTS, WEIGHTS_INDEX, checkpoint_folders, chosen_checkpoints, is_run_folder
from broadloom.disk import Checksum, checksum
from broadloom.engine.state import Piece
from broadloom.errors import BroadloomError
from broadloom.model.sources.tensorfile import STORED_TYPES, TensorFile
from broadloom.plan.layout.buffers import Box

logger = logging.getLogger(__name__)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self._files: dict[str, TensorFile] = {}

    def verify(self, names: Sequence[str]) -> None:
        verify_sizes(self.folder, {name: self.manifest.files[name] for name in names})
        with ThreadPoolExecutor(4) as pool:
            for name, found in zip(names, pool.map(checksum, (self.folder / name for name in names)), strict=True):
                if found != self.manifest.files[name]:
                    raise DamageError(f"{self.folder / name} doesn't match its checksum.")

    def restore(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            for quantity, tensor in piece.tensors.items():
                assert isinstance(tensor, Tensor)
                self.read_into(tensor, piece.parameter.name, piece.box, quantity)

    def carried(self) -> dict[str, Callable[[], Tensor]]:
        """The tensors that are only kept for the export."""

        def read(name: str, shape: tuple[int, ...], dtype: str) -> Tensor:
            box = Box.around(shape)
            return self.read_into(torch.zeros(box.shape, dtype=STORED_TYPES[dtype]), name, box).reshape(shape)

        parameters = self.manifest.parameters.items()
        return {name: partial(read, name, each.shape, each.carried) for name, each in parameters if each.carried}

    @torch.no_grad()
    def read_into(self, target: Tensor, name: str, box: Box, quantity: Content = "weight") -> Tensor:
        parameter = self.manifest.parameters[name]
        for rank, stored in parameter.parts_in(box):
            shared = Box(_overlap(box.rows, stored.rows), _overlap(box.columns, stored.columns))
            file, key = self._file("frozen" if parameter.frozen else quantity, rank), tensor_name(name, stored)
            if file.shapes.get(key) != stored.shape:
                raise DamageError(f"{file.path} doesn't hold {key}, as its manifest says.")
            _within(box, shared).of(target).copy_(file.read(key, _within(stored, shared)))
        return target

    def _file(self, content: Content, rank: int) -> TensorFile:
        if (name := file_name(content, rank)) not in self._files:
            self._files[name] = TensorFile(self.folder / name)
        return self._files[name]


class Search(NamedTuple):
    whole: Checkpoint | None  # None only if there are no checkpoints at all
    damaged: list[Path]  # the newer ones that were passed over


def verify_sizes(folder: Path, files: Mapping[str, Checksum]) -> None:
    for name, expected in files.items():
        if not (path := folder / name).is_file():
            raise DamageError(f"{path} is missing.")
        if (size := path.stat().st_size) != expected.size:
            raise DamageError(f"{path} has {size:,} bytes instead of {expected.size:,}.")


def is_checkpoint(path: Path) -> bool:
    is_export = (path / WEIGHTS).exists() or (path / WEIGHTS_INDEX).exists()
    return not is_export and ((path / MANIFEST).exists() or any(path.glob("weight-?????.safetensors")))


def find_checkpoint(path: Path, host: Group = ALONE, moments: bool = False) -> Checkpoint | None:
    """The checkpoint at `path`, or the newest whole one of the run at `path`. None if it is neither, or has none."""
    if is_checkpoint(path):
        return _first_whole([path], host, moments).whole
    return search_run(path, host, moments).whole if is_run_folder(path) else None


def require_checkpoint(path: Path, host: Group = ALONE, moments: bool = False) -> Checkpoint:
    if checkpoint := find_checkpoint(path, host, moments):
        return checkpoint
    if is_run_folder(path):
        raise BroadloomError(f"The run in {path} has no checkpoint. Let it train until it has saved one.")
    raise BroadloomError(f"{path} is neither a run folder nor a checkpoint, such as RUN/checkpoints/step-000100.")


def search_run(run: Path, host: Group, moments: bool) -> Search:
    listing = (lambda run: checkpoint_folders(run).values()) if moments else chosen_checkpoints
    # The first rank's listing decides, since a run that is still going may publish while the ranks look.
    folders = on_first_rank(host, lambda: list(map(str, listing(run))))
    return _first_whole([Path(folder) for folder in folders], host, moments)


def _first_whole(folders: list[Path], host: Group, moments: bool) -> Search:
    problems: list[str] = []
    for index, folder in enumerate(folders):
        opened = _open_verified(folder, host, moments)
        if isinstance(opened, Checkpoint):
            for problem in problems:
                logger.warning("A checkpoint is damaged: %s Going back to %s, the last whole one.", problem, folder)
            return Search(opened, folders[:index])
        problems.append(opened)
    if problems:
        raise DamageError(
            f"Every checkpoint there is damaged: {' '.join(problems)} Nothing was changed. "
            "Restore one from a copy, or train again into another output folder."
        )
    return Search(None, [])


def _open_verified(folder: Path, host: Group, moments: bool) -> Checkpoint | str:
    """The checkpoint, or what is wrong with it. The ranks share the reading."""
    opened: list[Checkpoint] = []

    def find_damage() -> str | None:
        try:
            opened.append(checkpoint := Checkpoint(folder))
            names = sorted(checkpoint.manifest.files if moments else checkpoint.manifest.model_files)
            checkpoint.verify(names[host.rank :: host.size])
        except DamageError as error:
            return str(error)
        return None

    return next(filter(None, on_every_rank(host, find_damage)), None) or opened[0]


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _within(outer: Box, inner: Box) -> Box:
    """`inner`, counted from the corner of `outer`."""
    top, left = outer.rows.start, outer.columns.start
    rows, columns = inner.rows, inner.columns
    return Box(range(rows.start - top, rows.stop - top), range(columns.start - left, columns.stop - left))
