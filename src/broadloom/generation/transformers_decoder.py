"""Decoding on transformers' own layers and caches. Each row takes its step alone, so it is right but not fast."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from broadloom.generation.decoder import Prefill
from broadloom.model.modules.units import own_attention
from broadloom.model.weights import WeightSource
from broadloom.plan.layout.buffers import Box
from broadloom.spec.architecture import Architecture
from broadloom.spec.units import declare_units, parameters_of

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class TransformersModel:
    """A whole model on one device."""

    def __init__(
        self, architecture: Architecture, source: WeightSource, device: torch.device, dtype: torch.dtype
    ) -> None:
        used = {parameter.name: parameter for parameter in parameters_of(declare_units(architecture))}

        def read(name: str) -> Tensor | None:
            return source.read(used[name], Box.whole(used[name])).reshape(used[name].shape) if name in used else None

        self.architecture, self.device, self.dtype = architecture, device, dtype
        self.module = architecture.modules.load(read, device, dtype)


@dataclass
class _Row:
    tokens: Tensor
    cache: dict[str, Any]  # as the model's keyword; empty if it has none, and then reads all the tokens again


class TransformersDecoder:
    def __init__(self, model: TransformersModel) -> None:
        self.device, self._model = model.device, model
        self._rows: dict[int, _Row] = {}
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.module.forward).parameters

    @property
    def cache_bytes(self) -> int:
        caches = (cache for row in self._rows.values() for cache in row.cache.values())
        parts = [vars(layer) for cache in caches for layer in getattr(cache, "layers", ())]
        return sum(leaf.nbytes for leaf in tree_leaves(parts) if isinstance(leaf, Tensor))

    def reserve(self, row: int, tokens: int) -> bool:
        return True  # its caches grow as they go

    def prefill(self, prompts: Sequence[Prefill]) -> Tensor:
        last = []
        for prompt in prompts:
            row = _Row(torch.as_tensor(prompt.tokens, device=self.device), {})
            logits = self._run(row, row.tokens, wanted=len(row.tokens) - prompt.watch_from if prompt.watch else 1)
            if prompt.watch:
                prompt.watch(logits)
            self._rows |= {number: copy.deepcopy(row) for number in prompt.rows}
            last.append(logits[-1])
        return torch.stack(last)

    def prepare(self) -> None:
        return None

    def step(self, rows: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        logits = []
        for number, token in zip(rows.tolist(), tokens.long().split(1), strict=True):
            row = self._rows[number]
            row.tokens = torch.cat([row.tokens, token])
            logits.append(self._run(row, token if row.cache else row.tokens, wanted=1))
        return torch.cat(logits)

    def free(self, row: int) -> None:
        self._rows.pop(row, None)

    @torch.no_grad()
    def _run(self, row: _Row, new: Tensor, wanted: int) -> Tensor:
        """The logits after the last `wanted` of the new tokens."""
        options = {"logits_to_keep": wanted} if self._keeps_logits else {}
        with own_attention():
            output = self._model.module(input_ids=new[None], use_cache=True, **row.cache, **options)
        fields = dict(output.items())  # `output` itself warns if it is asked for a cache by an older name
        row.cache = dict([(name, fields[name]) for name in _CACHE_NAMES if name in fields][:1])
        return output.logits[0, -wanted:, : self._model.architecture.vocab_size].float()
