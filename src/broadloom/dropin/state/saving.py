"""Save a sharded model and its optimizer, each rank its own shard, and load them on any number of ranks."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from broadloom.disk import Checksum, checksum, replacing, sync
from broadloom.dropin.buffers import Entry, elements_of
from broadloom.dropin.ranks import Ranks
from broadloom.dropin.runtime import Runtime
from broadloom.dropin.state.dicts import local_state
from broadloom.dropin.state.files import open_tensors
from broadloom.dropin.state.manifest import FILE_NAME, Manifest, SavedParameter, pack, read_manifest, unpack
from broadloom.errors import BroadloomError

Shards = dict[str, dict[str, Tensor]]
"""By parameter: this rank's elements of its weight, and of each part of its optimizer state."""


def save_sharded(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    *,
    weights: bool = True,
) -> None:
    """Write a checkpoint into a folder that all ranks see. An earlier one there stays whole until this one is.

    `extra` is rank 0's own state, such as the step and a scheduler's state dict. Call this on every rank.
    """
    runtime, folder = Runtime.of(model), Path(folder)
    ranks = runtime.ranks
    token = ranks.broadcast(torch.tensor(secrets.randbits(63), device=ranks.device))
    checksums = torch.zeros(ranks.shards.size, 2, dtype=torch.int64, device=ranks.device)
    with _together(ranks, f"save to {folder}"):
        shards, rest = _collect(runtime, optimizer, weights)
        tensors = {
            f"{kind}/{name}": part.detach().cpu().clone() for name in shards for kind, part in shards[name].items()
        }
        manifest = Manifest(
            save=f"{token.item():016x}",
            shards=ranks.shards.size,
            parameters=_places(runtime, shards),
            rest=pack(rest | {"extra": extra}, tensors) if ranks.everyone.rank == 0 else None,
        )
        if ranks.replicas.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
            path = manifest.file(folder, ranks.shards.rank)
            save_file(tensors, path)
            sync(path)
            checksums[ranks.shards.rank] = torch.tensor(checksum(path))
    manifest.checksums = [Checksum(*row) for row in ranks.everyone.max(checksums).tolist()]
    with _together(ranks, f"save to {folder}"):
        if ranks.everyone.rank == 0:
            _publish(manifest, folder)


def load_sharded(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, *, weights: bool = True
) -> Any:
    """Load what `save_sharded` wrote, and return its `extra`. After an error, nothing has been changed."""
    runtime, folder = Runtime.of(model), Path(folder)
    with _together(runtime.ranks, f"load {folder}"):
        manifest = read_manifest(folder)
        _check_shapes(runtime, manifest, folder, weights)
        _check_files(runtime.ranks, manifest, folder)
        shards = _read(runtime, manifest, folder, weights, optimizer is not None)
        try:
            with open_tensors(manifest.file(folder, 0)) as file:
                rest = unpack(manifest.rest, file)
            buffers, saved_optimizer, extra = rest["buffers"], rest["optimizer"], rest["extra"]
            state = {} if optimizer is None else _optimizer_state(runtime, optimizer, saved_optimizer, shards, folder)
        except (KeyError, TypeError, ValueError) as error:
            raise BroadloomError(f"{folder / FILE_NAME} is damaged: {error!r}.") from None
    if weights:
        runtime.model.load_state_dict(buffers | {name: shards[name]["weight"] for name in shards}, strict=False)
    if optimizer is not None:
        optimizer.load_state_dict(state)
    return extra


@contextmanager
def _together(ranks: Ranks, job: str) -> Iterator[None]:
    """If the enclosed work fails on any rank, all ranks raise, and none waits for another."""
    problem: Exception | None = None
    try:
        yield
    except (BroadloomError, OSError, SafetensorError) as error:
        problem = error
    failed = int(ranks.everyone.max(torch.tensor(ranks.everyone.rank if problem else -1, device=ranks.device)))
    if failed >= 0:
        raise BroadloomError(f"Can't {job}: {problem or f'rank {failed} failed, and names the cause.'}") from problem


def _collect(runtime: Runtime, optimizer: Optimizer | None, weights: bool) -> tuple[Shards, dict[str, Any]]:
    shards: Shards = {entry.name: {"weight": entry.parameter} if weights else {} for entry in runtime.entries}
    buffers = {name: value for name, value in local_state(runtime).items() if not isinstance(value, nn.Parameter)}
    if optimizer is None:
        return shards, {"buffers": buffers, "optimizer": None}
    groups, scalars = _group_names(runtime, optimizer), {}
    for entry in (entry for entry in runtime.entries if entry.parameter in optimizer.state):
        state = optimizer.state[entry.parameter]
        elementwise = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.ndim}
        shards[entry.name] |= {f"state.{key}": value for key, value in elementwise.items()}
        scalars[entry.name] = {key: value for key, value in state.items() if key not in elementwise}
    options = [group | {"params": members} for group, members in zip(optimizer.param_groups, groups, strict=True)]
    kind = type(getattr(optimizer, "optimizer", optimizer)).__name__
    return shards, {"buffers": buffers, "optimizer": {"kind": kind, "groups": options, "scalars": scalars}}


def _places(runtime: Runtime, shards: Shards) -> dict[str, SavedParameter]:
    return {
        entry.name: SavedParameter(
            shape=list(entry.shape), offset=entry.offset, shard_size=flat.shard_size, sharded=list(shards[entry.name])
        )
        for flat in runtime.flats
        for entry in flat.entries
    }


def _group_names(runtime: Runtime, optimizer: Optimizer) -> list[list[str]]:
    if runtime.adapt_optimizer is not None:
        runtime.adapt_optimizer(optimizer)
    names = {id(entry.parameter): entry.name for entry in runtime.entries}
    if any(id(parameter) not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise BroadloomError("The optimizer also trains parameters of another model. Give each model its own.")
    return [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]


def _publish(manifest: Manifest, folder: Path) -> None:
    if missing := [shard for shard in range(manifest.shards) if not manifest.file(folder, shard).exists()]:
        raise BroadloomError(f"Rank 0 can't see the files of ranks {missing}. Use a folder that all ranks share.")
    with replacing(folder / FILE_NAME) as partial:
        partial.write_text(manifest.text())
    sync(folder)
    for path in manifest.stale_files(folder):
        path.unlink()


def _check_files(ranks: Ranks, manifest: Manifest, folder: Path) -> None:
    """Each file is read whole by one rank."""
    for shard, expected in list(enumerate(manifest.checksums or ()))[ranks.everyone.rank :: ranks.everyone.size]:
        if checksum(path := manifest.file(folder, shard)) != expected:
            raise BroadloomError(
                f"{path} is damaged: it doesn't match its checksum. Load another save, or copy it again."
            )


def _check_shapes(runtime: Runtime, manifest: Manifest, folder: Path, weights: bool) -> None:
    ours = {entry.name: list(entry.shape) for entry in runtime.entries}
    theirs = {name: place.shape for name, place in manifest.parameters.items()}
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            there, here = theirs.get(name, "missing"), ours.get(name, "missing")
            raise BroadloomError(f"{name} is {there} there, and {here} in the model. Build the model as it was saved.")
        if weights and "weight" not in manifest.parameters[name].sharded:
            raise BroadloomError(f"{folder} was saved without weights. Load it with weights=False.")


def _read(runtime: Runtime, manifest: Manifest, folder: Path, weights: bool, state: bool) -> Shards:
    with ExitStack() as stack:

        @cache
        def file(shard: int) -> Any:
            return stack.enter_context(open_tensors(manifest.file(folder, shard)))

        def read(entry: Entry, kind: str) -> Tensor:
            place = manifest.parameters[entry.name]
            parts = [
                file(shard).get_slice(f"{kind}/{entry.name}")[span].reshape(-1)
                for shard, span in _overlaps(entry, place)
            ]
            if sum(map(len, parts)) != len(entry.own):
                raise BroadloomError(f"Its files don't hold all of {entry.name}, so they or {FILE_NAME} are damaged.")
            return (torch.cat(parts) if parts else torch.empty(0)).view(entry.shard_shape)

        return {
            entry.name: {
                kind: read(entry, kind)
                for kind in manifest.parameters[entry.name].sharded
                if (weights if kind == "weight" else state)
            }
            for entry in runtime.entries
        }


def _overlaps(entry: Entry, place: SavedParameter) -> Iterator[tuple[int, slice]]:
    """The saved shards that hold this rank's elements, and where in each."""
    position = entry.own.start
    while position < entry.own.stop and place.shard_size:
        shard = (place.offset + position) // place.shard_size
        held = elements_of(shard, place.shard_size, place.offset, entry.shape.numel())
        stop = min(held.stop, entry.own.stop)
        yield shard, slice(position - held.start, stop - held.start)
        position = stop


def _optimizer_state(
    runtime: Runtime, optimizer: Optimizer, saved: Any, shards: Shards, folder: Path
) -> dict[str, Any]:
    if saved is None:
        raise BroadloomError(f"{folder} was saved without an optimizer. Load it without one.")
    groups, kind = _group_names(runtime, optimizer), type(getattr(optimizer, "optimizer", optimizer)).__name__
    if saved["kind"] != kind or [set(group["params"]) for group in saved["groups"]] != list(map(set, groups)):
        raise BroadloomError(f"This {kind} isn't set up as the saved {saved['kind']} was. Give it the same groups.")
    numbers = {name: number for number, name in enumerate(name for group in groups for name in group)}
    state = {
        numbers[name]: scalars
        | {key.removeprefix("state."): part for key, part in shards[name].items() if key != "weight"}
        for name, scalars in saved["scalars"].items()
    }
    options = [
        group | {"params": [numbers[name] for name in names]}
        for group, names in zip(saved["groups"], groups, strict=True)
    ]
    return {"state": state, "param_groups": options}
