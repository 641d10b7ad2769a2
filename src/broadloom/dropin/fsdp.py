"""`fully_shard`: FSDP2's and YaFSDP's interface, in front of `shard()`.

No call can know that it is the last, so each only marks its module. The outermost marked module is sharded when it
is first used. Until then its weights are whole, so that whatever initialises or loads them sees their real shapes.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves, tree_map_only

from broadloom.dropin.api import check_model, shard
from broadloom.dropin.calls import cast_floats
from broadloom.dropin.optimizers import adapt_torch_clipping
from broadloom.dropin.runtime import DEFERRED, Runtime
from broadloom.dropin.state.dtensors import DTensorStates
from broadloom.errors import BroadloomError


@dataclass
class _Options:
    """What one module was marked with. `root` belongs to the outermost marked module around it."""

    mesh: DeviceMesh
    reshard: bool
    dtype: torch.dtype | None
    reduce_dtype: torch.dtype
    root: "_Root"
    prefetch: int = 1


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    mp_policy: Any = None,
    offload_policy: Any = None,
    **others: Any,
) -> Any:
    """Call it on each layer and then on the whole model, as with torch's. `module` may be a list of modules.

    Args:
        mesh: The ranks that share the weights. With two dimensions, they are replicated along the first.
        reshard_after_forward: False keeps a layer gathered for the backward pass. For every layer, that is `zero=2`.
        mp_policy: torch's `MixedPrecisionPolicy`. All calls must agree in `param_dtype` and `reduce_dtype`.
        offload_policy: Only torch's default, which offloads nothing.
    """
    if hasattr(offload_policy, "pin_memory"):
        others["offload_policy"] = offload_policy
    if given := [name for name, value in others.items() if value]:
        raise BroadloomError(f"Broadloom's fully_shard has no counterpart of {given[0]}. Leave it out.")
    if mesh is None:
        mesh = _default_mesh()
    if mesh.ndim > 2:
        raise BroadloomError(f"The mesh must have one or two dimensions, not {mesh.ndim}. Pass its data-parallel part.")
    dtype = getattr(mp_policy, "param_dtype", None)
    reduce_dtype = getattr(mp_policy, "reduce_dtype", None) or dtype or torch.float32
    for each in [module] if isinstance(module, nn.Module) else module:
        if isinstance(each, FSDPModule | nn.ModuleList | nn.ModuleDict):
            raise BroadloomError(f"Call fully_shard once on each layer, and not on this {type(each).__name__}.")
        options = _Options(mesh, reshard_after_forward is not False, dtype, reduce_dtype, _Root(each))
        for inner in _marked(each):
            inner._sharding.root.dissolve()
            inner._sharding.root = options.root
        each.__class__ = _sharded_class(type(each))  # type: ignore[arg-type]
        vars(each)["_sharding"] = options
        if dtype is not None and getattr(mp_policy, "cast_forward_inputs", True):
            each.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)
        if output_dtype := getattr(mp_policy, "output_dtype", None):
            each.register_forward_hook(partial(_cast_outputs, output_dtype))
    return module


class ShardedModule(FSDPModule):
    """The methods that a loop calls on a module of FSDP2. Those that aren't here raise."""

    _sharding: _Options

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A slice of a `Sequential` is made by its class, and isn't marked."""
        return cls.__bases__[1](*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise BroadloomError("A sharded model can't be copied or pickled. Copy it before fully_shard().")

    def unshard(self, async_op: bool = False) -> Any:
        """Make the module's own weights whole, until `reshard` or the next forward pass."""
        self._sharding.root.unshard(self)
        return SimpleNamespace(wait=lambda: None) if async_op else None

    def reshard(self) -> None:
        self._sharding.root.reshard(self)

    def _prefetch(self, modules: list[Any]) -> None:
        self._sharding.prefetch = max(self._sharding.prefetch, len(modules))

    def _schedule(self, *args: Any, **kwargs: Any) -> None:
        """These say when FSDP2 communicates, and change no result. Here every backward pass adds to the shards."""

    set_modules_to_forward_prefetch = set_modules_to_backward_prefetch = _prefetch
    set_requires_gradient_sync = set_requires_all_reduce = set_is_last_backward = _schedule
    set_reshard_after_forward = set_reshard_after_backward = set_unshard_in_backward = _schedule
    set_post_optim_event = set_force_sum_reduction_for_comms = reset_iter_state = _schedule

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        return super(FSDPModule, self)._apply(*args, **kwargs)  # type: ignore[misc]

    def _get_fsdp_state(self) -> NoReturn:
        caller = inspect.stack(context=0)[1].function
        raise BroadloomError(f"Broadloom's fully_shard has no counterpart of FSDP2's {caller}. Remove the call.")


class _Root:
    """Shards a model at its first forward pass, at its first `state_dict`, or when a call of Broadloom's needs it."""

    def __init__(self, model: nn.Module) -> None:
        if any(inner._sharding.root.runtime for inner in _marked(model)):
            raise BroadloomError("A part of the model has run already. Make every call of fully_shard before that.")
        check_model(model, deferred=True)
        self.model = model
        self.runtime: Runtime | None = None
        self._unsharded: set[object] = set()
        self._whole_weights = ExitStack()
        self._triggers = [model.register_load_state_dict_pre_hook(self._before_loading)]
        self._triggers.append(model.register_state_dict_pre_hook(self._before_saving))
        for module in model.modules():
            self._triggers.append(module.register_forward_pre_hook(self._first_call, prepend=True, with_kwargs=True))
        for parameter in model.parameters():
            parameter.full_tensor = partial(_copy, parameter)  # type: ignore[attr-defined]
        vars(model)[DEFERRED] = self.start

    def dissolve(self) -> None:
        vars(self.model).pop(DEFERRED, None)
        while self._triggers:
            self._triggers.pop().remove()

    def start(self) -> Runtime:
        if self.runtime is not None:
            return self.runtime
        settings = _settings(self.model)
        self.dissolve()
        with torch.inference_mode(False), torch.no_grad():
            runtime = self.runtime = Runtime.of(shard(self.model, **settings, cast_inputs=False))
        DTensorStates(runtime, _marked(self.model)[0]._sharding.mesh)
        adapt_torch_clipping(runtime)
        self.model.register_forward_pre_hook(self._before_forward, prepend=True, with_kwargs=True)
        return runtime

    def unshard(self, module: object) -> None:
        runtime = self.start()
        if not self._unsharded:
            self._whole_weights.enter_context(runtime.whole_weights())
        self._unsharded.add(module)
        own = [unit for unit in runtime.units if unit.block is module]
        for unit in own or [unit for unit in runtime.units if unit.block is None]:
            runtime.unshard(unit)

    def reshard(self, module: object) -> None:
        self._unsharded.discard(module)
        if not self._unsharded:
            self._whole_weights.close()

    @torch.compiler.disable
    def _first_call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """The hooks that sharding adds come too late for this call, so it runs them."""
        runtime = self.start()
        inputs = self._before_forward(module, args, kwargs)
        runtime.enter(module, *inputs)
        return inputs

    @torch.compiler.disable
    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._unsharded.clear()
        self._whole_weights.close()
        device, inputs = self.start().ranks.device, (args, kwargs)
        if all(leaf.device == device for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)):
            return inputs
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)

    def _before_saving(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        self.start()

    def _before_loading(self, module: nn.Module, state: dict[str, Any], *_: object) -> None:
        if any(hasattr(value, "placements") for value in state.values()):
            self.start()


def _settings(model: nn.Module) -> dict[str, Any]:
    """`shard()`'s arguments, from those of all the calls."""
    marked, blocks = _marked(model), list(_blocks(model))
    owners = [module._sharding for module in marked if _owns_parameters(module)]
    for name, word in (("mesh", "mesh"), ("dtype", "param_dtype"), ("reduce_dtype", "reduce_dtype")):
        if len(values := {getattr(options, name) for options in owners}) > 1:
            raise BroadloomError(
                f"The calls of fully_shard differ in {word}: {' and '.join(sorted(map(str, values)))}. "
                "Give them all the same mesh and mp_policy."
            )
    mesh = owners[0].mesh
    flat = mesh if mesh.ndim == 1 else mesh._flatten()
    reshards = any(module._sharding.reshard for module in blocks or marked[:1])
    kept = [block for block in blocks[:-1] if reshards and not block._sharding.reshard]  # the last stays anyway
    return {
        "zero": 3 if reshards else 2,
        "keep_gathered": kept,
        "dtype": owners[0].dtype,
        "reduce_dtype": owners[0].reduce_dtype,
        "device": mesh.device_type if mesh.device_type != "cuda" else torch.cuda.current_device(),
        "group": flat.get_group(),
        "shard_ranks": mesh.size(-1),
        "blocks": blocks,
        "prefetch": max(module._sharding.prefetch for module in marked),
    }


def _blocks(parent: nn.Module) -> Iterator[Any]:
    """The marked layers. A marked embedding or head would only enlarge every slot, and a marked body holds layers."""
    for child in parent.children():
        inner = list(_blocks(child))
        listed = isinstance(parent, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        if isinstance(child, ShardedModule) and (listed or (not inner and any(True for _ in child.children()))):
            yield child
        else:
            yield from inner


def _marked(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, ShardedModule)]


def _owns_parameters(module: nn.Module) -> bool:
    unmarked = (child for child in module.children() if not isinstance(child, ShardedModule))
    return any(True for _ in module.parameters(recurse=False)) or any(map(_owns_parameters, unmarked))


@cache
def _sharded_class(kind: type) -> type:
    """It keeps the name, by which transformers finds a model's conversions and writes its config."""
    return type(kind.__name__, (ShardedModule, kind), {"__module__": kind.__module__})


def _default_mesh() -> DeviceMesh:
    on_gpu = torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo")
    if not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpu else "gloo")
    return init_device_mesh("cuda" if on_gpu else "cpu", (dist.get_world_size(),))


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return cast_floats(args, dtype), cast_floats(kwargs, dtype)


def _cast_outputs(dtype: torch.dtype, module: nn.Module, args: Any, output: Any) -> Any:
    return tree_map_only(Tensor, partial(cast_floats, dtype=dtype), output)


def _copy(parameter: Tensor) -> Tensor:
    return parameter.detach().clone()
