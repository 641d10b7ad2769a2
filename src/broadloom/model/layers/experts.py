"""A mixture of experts. Each rank runs its own experts on the tokens that chose them."""

import torch
from torch import Tensor

from broadloom import ops
from broadloom.model.batch import Batch
from broadloom.model.layers.base import Layer, Scope
from broadloom.model.layers.feed_forward import FeedForward
from broadloom.model.layers.router import Router
from broadloom.spec import layers as specs
from broadloom.spec.layers.experts import TILE_ROWS


class Experts(Layer):
    def __init__(self, spec: specs.Experts, scope: Scope) -> None:
        self.router, self.splits = Router(spec.router, scope), scope.splits
        self.up, self.down = (GroupedLinear(spec, name, scope) for name in ("gate_up_proj", "down_proj"))
        self.shared = FeedForward(spec.shared, scope) if spec.shared else None
        self.shared_gate = scope[spec.shared_gate] if spec.shared_gate else None
        holders = self.splits.tensor.size * self.splits.experts.size
        self.limit, self.sharpness, self.count = spec.limit, spec.sharpness, spec.router.experts // holders

    def __call__(self, x: Tensor, batch: Batch, read: bool = True) -> Tensor:
        routed = self.run(x, *self.choose(x, batch), read)
        return routed + self.run_shared(x, batch) if self.shared else routed

    def unread(self, x: Tensor, batch: Batch) -> Tensor:
        return self(x, batch, read=False)

    def choose(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each tensor rank has all tokens, and answers for a share of the experts. Choices count from its first."""
        chosen, weights = self.router(x, batch)
        first = self.splits.tensor.rank * self.splits.experts.size * self.count
        return chosen - first if first else chosen, weights

    def run_shared(self, x: Tensor, batch: Batch) -> Tensor:
        assert self.shared is not None
        shared = self.shared(x, batch)
        return shared * ops.linear(x, self.shared_gate).sigmoid() if self.shared_gate else shared

    def run(self, x: Tensor, chosen: Tensor, weights: Tensor, read: bool, choices: int | None = None) -> Tensor:
        """This rank's own experts. So many of the `choices` are theirs, if the host knows."""
        groups = ops.group_by_expert(chosen, self.count, choices)
        if self.limit is None and self.up.adapter is None:
            return ops.gated_experts(x, weights, groups, self.up.weight, self.down.weight, read)
        tokens, real = groups.tokens, groups.choices[:, None] >= 0
        row_weights = ops.spread(weights.reshape(-1, 1), groups.choices.clamp(min=0), groups.places.view(-1, 1)) * real
        outputs = self.down(self._activate(self.up(ops.spread(x, tokens, groups.places), groups)), groups)
        return ops.combine(outputs * row_weights.to(x.dtype), tokens, groups.places)

    def _activate(self, gate_up: Tensor) -> Tensor:
        if self.limit is None:
            return ops.swiglu(gate_up)
        gate, up = gate_up[:, ::2].clamp(max=self.limit), gate_up[:, 1::2].clamp(-self.limit, self.limit)
        return (up + 1) * gate * torch.sigmoid(self.sharpness * gate)


class GroupedLinear:
    """One linear layer of each of this rank's experts."""

    def __init__(self, spec: specs.Experts, name: str, scope: Scope) -> None:
        weights, name = scope.expert_weights or scope.weights, f"{scope.unit.prefix}{spec.name}.{name}"
        self.weight, self.bias, self.transposed = weights[name], weights.get(f"{name}_bias"), spec.limit is not None
        self.adapter = None
        if (lora := scope.unit.lora) and (down := weights.get(f"{name}.lora_A.weight")):
            self.adapter = down, weights[f"{name}.lora_B.weight"], lora.scale

    def __call__(self, rows: Tensor, groups: ops.Groups) -> Tensor:
        outputs = ops.grouped_linear(rows, self.weight, groups, self.transposed)
        if self.adapter:
            down, up, scale = self.adapter
            outputs = outputs + ops.grouped_linear(ops.grouped_linear(rows, down, groups) * scale, up, groups)
        if self.bias is None:
            return outputs
        # As a matmul, the lookup has a gradient that is summed in the same order every time.
        members = groups.tile_experts[:, None] == torch.arange(len(groups.counts), device=rows.device)
        biases = members.to(rows.dtype) @ self.bias.tensor(rows)
        return (outputs.unflatten(0, (len(biases), TILE_ROWS)) + biases[:, None]).flatten(0, 1)
