"""The stages of a transformers model as the engine's units: on its weights, with adapters, and compiled on a GPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from broadloom.config.schema import LoraConfig
from broadloom.model.batch import Batch, Hidden
from broadloom.model.hashing import key_of
from broadloom.model.layers.base import Scope
from broadloom.model.modules.skeleton import on_device
from broadloom.model.modules.stages import Anatomy, Stages
from broadloom.ops import uses_kernels

# All layers share their code, and each kind is compiled for training, for scoring, and for documents of any number.
_MOST_COMPILATIONS = 64


def own_attention() -> AbstractContextManager[object]:
    """For a model that calls torch's attention. cuDNN's builds a plan for each new length, so it is left out."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def compiles(anatomy: Anatomy, device: torch.device) -> bool:
    """A layer that takes one document at a time may loop over its tokens, and would compile anew for each length."""
    return anatomy.packed and uses_kernels(device)


def build_units(
    model: Any, anatomy: Anatomy, scopes: list[Scope], device: torch.device, dtype: torch.dtype
) -> list[Any]:
    stages = Stages(on_device(model, device, dtype, lambda name: None), anatomy)
    kinds = {"embedding": _Embedding, "block": _Block, "head": _Head}
    return [kinds[scope.unit.kind](stages, scope, device) for scope in scopes]


class _Unit:
    def __init__(self, stages: Stages, scope: Scope, device: torch.device) -> None:
        self._stages, self._scope, self._device = stages, scope, device
        self._names = list(scope.unit.by_name)
        self._random = stages.anatomy.random or bool(scope.unit.lora and scope.unit.lora.dropout)

    def _tensors(self, module: nn.Module, anchor: Tensor) -> dict[str, Tensor]:
        """The engine's weights, each in the shape and type of the module's own. A table loses its padding."""
        tensors = {}
        for name in self._names:
            holder, _, attribute = name.rpartition(".")
            own, tensor = getattr(module.get_submodule(holder), attribute), self._scope[name].tensor(anchor)
            tensors[name] = (tensor if tensor.shape == own.shape else tensor[: len(own)]).to(own.dtype)
        return tensors

    @contextmanager
    def _running(self, batch: Batch) -> Iterator[None]:
        """Dropout draws the same numbers when a unit is recomputed, and when a run is resumed."""
        self._stages.train(batch.noise is not None)
        with ExitStack() as stack:
            if self._stages.anatomy.attention == "sdpa":
                stack.enter_context(own_attention())
            if batch.noise and self._random:
                on_gpu = self._device.type == "cuda"
                stack.enter_context(torch.random.fork_rng(devices=[self._device] * on_gpu))
                generator = torch.cuda.default_generators[self._device.index] if on_gpu else torch.default_generator
                generator.manual_seed(key_of(batch.noise.key, batch.noise.first_row, self._scope.unit.index))
            yield


class _Embedding(_Unit):
    def __call__(self, hidden: Hidden, batch: Batch) -> Hidden:
        with self._running(batch):
            stream, groups = self._stages.before_layers(batch, self._tensors(self._stages.model, hidden.stream))
        return Hidden(stream, carried=groups)


class _Block(_Unit):
    def __init__(self, stages: Stages, scope: Scope, device: torch.device) -> None:
        super().__init__(stages, scope, device)
        self._index, lora = scope.unit.index - 1, scope.unit.lora
        self._layer = stages.layers[self._index]
        for name in self._names:
            if lora and name.endswith(".lora_A.weight"):
                _adapt(self._layer, name.removesuffix(".lora_A.weight"), scope, lora)
        if compiles(stages.anatomy, device):
            self._layer.compile()

    def __call__(self, hidden: Hidden, batch: Batch) -> Hidden:
        with self._running(batch), torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS):
            # A pipeline's later ranks work the layers' arguments out for themselves. No weight goes into those.
            groups = hidden.carried or self._stages.before_layers(batch, {})[1]
            tensors = self._tensors(self._layer, hidden.stream)
            if not batch.adapters:
                tensors |= {name: torch.zeros_like(x) for name, x in tensors.items() if name.endswith(".lora_B.weight")}
            stream = self._stages.layer(self._index, hidden.stream, groups, tensors)
        return Hidden(stream, carried=groups)


class _Head(_Unit):
    def __init__(self, stages: Stages, scope: Scope, device: torch.device) -> None:
        super().__init__(stages, scope, device)
        table, bias = self._names[0], stages.anatomy.bias
        self.vocabulary = replace(
            scope.vocabulary(table), bias=scope[bias] if bias else None, cap=stages.anatomy.logit_cap
        )
        self._names = [name for name in self._names if name not in (table, bias)]

    def __call__(self, hidden: Hidden, batch: Batch) -> Hidden:
        with self._running(batch):
            features = self._stages.after_layers(hidden.stream, batch, self._tensors(self._stages.model, hidden.stream))
        return Hidden(features.to(self.vocabulary.weight.data.dtype))


def _adapt(layer: nn.Module, name: str, scope: Scope, lora: LoraConfig) -> None:
    """The adapter's weights take their usual names, so that they are handed in with the others."""
    linear: Any = layer.get_submodule(name)
    for part in ("lora_A", "lora_B"):
        like, holder = scope[f"{name}.{part}.weight"].data, nn.Module()
        holder.weight = nn.Parameter(like.new_zeros(()).expand(like.shape), requires_grad=False)
        linear.add_module(part, holder)
    linear.lora_scale, linear.lora_dropout = lora.scale, lora.dropout
    linear.register_forward_hook(_add_adapter, prepend=True)


def _add_adapter(linear: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    x = F.dropout(inputs[0].to(linear.lora_A.weight.dtype), linear.lora_dropout, linear.training)
    return output + F.linear(F.linear(x, linear.lora_A.weight) * linear.lora_scale, linear.lora_B.weight)
