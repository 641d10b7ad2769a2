"""`shard()`: turn a model into this rank's share of it, in place."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from broadloom.dropin.autograd import ShardedParameters
from broadloom.dropin.buffers import FlatBuffer
from broadloom.dropin.direct import write_gradients_directly
from broadloom.dropin.optimizers import watch_optimizers
from broadloom.dropin.ranks import Ranks, join_ranks
from broadloom.dropin.runtime import DEFERRED, Runtime, Settings
from broadloom.dropin.state.dicts import adapt_state_dicts
from broadloom.dropin.state.files import WeightFiles
from broadloom.dropin.state.filling import Initialiser, fill_shards, require_set
from broadloom.dropin.units import BlockChoice, Unit, find_units, keeps_own_dtype, kept_blocks, own_parameters
from broadloom.errors import BroadloomError
from broadloom.model.sources.conversion import Conversion

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    zero: int = 3,
    dtype: torch.dtype | None = None,
    *,
    reduce_dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
    shard_ranks: int | None = None,
    group: dist.ProcessGroup | None = None,
    blocks: BlockChoice | None = None,
    prefetch: int = 1,
    keep_gathered: int | Iterable[nn.Module] = 0,
    weights: str | PathLike[str] | None = None,
    init: Initialiser | None = None,
    cast_inputs: bool = True,
    elementwise: Iterable[type[torch.optim.Optimizer]] = (),
) -> Model:
    """Shard a model over the ranks, in place, and return it. Its parameters become this rank's fp32 shards.

    Args:
        zero: What stays sharded: 1 the optimizer's state, 2 also the gradients, 3 also the weights.
        dtype: The precision in which the model computes. By default each parameter's own.
        reduce_dtype: The precision in which gradients cross the link.
        device: Where the model trains. By default where it is, and for a meta model a GPU if there is one.
        shard_ranks: Shard inside groups of this many ranks, and replicate across them.
        group: The data-parallel ranks. By default all.
        blocks: The modules, or their classes, that are gathered one by one. By default the members of module lists.
        prefetch: How many blocks are gathered ahead of the one that runs.
        keep_gathered: Blocks that stay gathered for the backward pass, which saves traffic: how many, or which.
        weights: A safetensors file or a folder of them, from which each rank reads only its share.
        init: Gives values to one module of a meta model. By default its `reset_parameters` and `_init_weights`.
        cast_inputs: Cast floating-point inputs to `dtype`.
        elementwise: Optimizer classes, beyond torch's own, that update each element on its own.
    """
    check_model(model)
    _check_settings(zero, prefetch, dtype, reduce_dtype)
    if keep_gathered and zero < 3:
        raise BroadloomError(f"zero={zero} keeps every block gathered. Leave out keep_gathered, or use zero=3.")
    units = find_units(model, blocks)
    kept = kept_blocks(units, keep_gathered, prefetch + 1)
    settings = Settings(zero, prefetch, reduce_dtype, dtype if cast_inputs else None, tuple(elementwise), kept)
    conversion = Conversion(model)
    files = None if weights is None else WeightFiles(Path(weights), conversion)
    ranks = join_ranks(_present_device(model) if device is None else torch.device(device), group, shard_ranks)
    names = {parameter: name for name, parameter in model.named_parameters()}
    unset_buffers = {name for name, buffer in model.named_buffers() if buffer.is_meta}
    for unit in units:
        unit.flats = _lay_out(unit, names, dtype, ranks)
    fill_shards(model, units, ranks, init, values=files is None)
    for unit in units:
        write_gradients_directly(unit)

    runtime = Runtime(model, units, ranks, settings, conversion)
    if files is not None:
        files.load(model, runtime.entries)
    for name in unset_buffers:
        require_set(name, model.get_buffer(name))
    watch_optimizers(runtime)
    adapt_state_dicts(runtime)
    _generate_in_step(model, ranks)
    vars(model).update(no_sync=runtime.no_sync, _ddp_params_and_buffers_to_ignore=_RefusalOfDDP())
    if zero == 3 and blocks is None and len(units) == 1 and ranks.everyone.rank == 0 and ranks.shards.size > 1:
        logger.warning(
            "The model has no list of layers, so it is gathered whole. Name its layers in shard(blocks=...)."
        )
    return model


def whole_weights(model: nn.Module) -> AbstractContextManager[None]:
    """Inside this context, a weight that is read by name is whole, as it is in `forward`. Enter it on every rank.

    Changes to such a weight are kept, and must be the same on every rank.
    """
    return Runtime.of(model).whole_weights()


class _RefusalOfDDP:
    """DDP starts by listing the parameters that it should ignore, which is the one chance to stop it."""

    def __iter__(self) -> Iterator[str]:
        raise BroadloomError(
            "A sharded model averages its own gradients, and can't be wrapped in DistributedDataParallel. "
            "With transformers, use broadloom.ShardedTrainer in place of Trainer."
        )


def _generate_in_step(model: nn.Module, ranks: Ranks) -> None:
    """A rank whose samples have ended must go on gathering weights for the others. transformers asks the whole job."""
    generation = sys.modules.get("transformers.generation.utils")
    if generation and ranks.everyone.size > 1 and ranks.everyone.size == dist.get_world_size():
        for module in model.modules():
            if isinstance(module, generation.GenerationMixin):
                module.generate = partial(module.generate, synced_gpus=True)


def check_model(model: nn.Module, deferred: bool = False) -> None:
    """With `deferred`, it may be a part without parameters, and parts of it may be waiting to be sharded."""
    if not isinstance(model, nn.Module) or (next(model.parameters(), None) is None and not deferred):
        raise BroadloomError(f"shard() needs an nn.Module that has parameters, and this {type(model).__name__} isn't.")
    if any(isinstance(module._parameters, ShardedParameters) for module in model.modules()):
        raise BroadloomError("The model, or a part of it, is sharded already. Call shard() once, on the whole model.")
    if not deferred and any(DEFERRED in vars(module) for module in model.modules()):
        raise BroadloomError("fully_shard() shards this model already. Leave it out, to use shard() or ShardedTrainer.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise BroadloomError(f"shard() takes the place of {type(model).__name__}. Pass it the model itself.")
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            raise BroadloomError(
                f"{name} is a {type(parameter).__name__}, and only plain, dense parameters can be sharded. "
                "Run a lazy module once first, and leave out quantisation and other sharding."
            )


def _check_settings(zero: int, prefetch: int, dtype: torch.dtype | None, reduce_dtype: torch.dtype) -> None:
    if zero not in (1, 2, 3):
        raise BroadloomError(f"zero must be 1, 2 or 3, not {zero!r}.")
    if not isinstance(prefetch, int) or prefetch < 0:
        raise BroadloomError(f"prefetch must be a number of blocks, not {prefetch!r}.")
    if dtype not in (None, torch.bfloat16, torch.float32):
        raise BroadloomError(
            f"dtype must be torch.bfloat16, torch.float32 or None, not {dtype!r}. "
            "float16 needs a loss scaler, and torch's would see only one rank's shard."
        )
    if reduce_dtype not in (torch.bfloat16, torch.float32):
        raise BroadloomError(f"reduce_dtype must be torch.float32 or torch.bfloat16, not {reduce_dtype!r}.")


def _present_device(model: nn.Module) -> torch.device:
    for parameter in model.parameters():
        if not parameter.is_meta:
            return parameter.device
    on_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
    return torch.device("cuda" if torch.cuda.is_available() and not on_gloo else "cpu")


def _lay_out(unit: Unit, names: dict[nn.Parameter, str], dtype: torch.dtype | None, ranks: Ranks) -> list[FlatBuffer]:
    """One flat buffer for each kind of parameter in the unit, the trained ones first."""
    exempt = {parameter for module in unit.modules if keeps_own_dtype(module) for parameter in module.parameters()}
    kinds: dict[tuple[bool, torch.dtype, torch.dtype], dict[str, nn.Parameter]] = {}
    for parameter in (parameter for module in unit.modules for parameter in own_parameters(module).values()):
        computed = dtype if dtype and parameter.is_floating_point() and parameter not in exempt else parameter.dtype
        kinds.setdefault((not parameter.requires_grad, parameter.dtype, computed), {})[names[parameter]] = parameter
    return [
        FlatBuffer(kinds[kind], kind[2], ranks.shards, ranks.device) for kind in sorted(kinds, key=lambda kind: kind[0])
    ]
