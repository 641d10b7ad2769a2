"""A router: which experts each token goes to, and with what weights."""

import torch
from torch import Tensor

from broadloom import ops
from broadloom.model.batch import Batch, Ledger
from broadloom.model.layers.base import Scope
from broadloom.ops.dispatch import widened
from broadloom.ops.mixture.routing import Routing, scores_of, shares_of
from broadloom.spec import layers as specs

BALANCE_LOSS, LOAD = "balance_loss", "expert_load"  # in the ledger


class Router:
    def __init__(self, spec: specs.Router, scope: Scope) -> None:
        self.spec, self.splits, self.layer = spec, scope.splits, scope.unit.index - 1
        self.weight, self.bias = scope[f"{spec.name}.weight"], scope[f"{spec.name}.bias"] if spec.bias else None
        self.moving_bias = scope[spec.moving_bias] if spec.moving_bias else None

    def __call__(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The experts and their fp32 weights, both [tokens, top_k]. Padding goes to none, which is -1."""
        logits = self._logits(x)
        routing = ops.route(logits, self.spec, self._offsets(logits), batch.real)
        if batch.rows is None or not batch.ledger or self.splits.tensor.rank:  # all tensor ranks route the same tokens
            return routing.chosen, routing.weights
        return routing.chosen, self._balance(batch.ledger, batch.rows.to(routing.picked.dtype), routing)

    def _logits(self, x: Tensor) -> Tensor:
        if self.spec.fp32:
            return widened(x) @ widened(self.weight.tensor(x)).T
        return ops.linear(x, self.weight, self.bias)

    def _offsets(self, logits: Tensor) -> Tensor | None:
        """The moving bias, and minus infinity outside a token's best groups."""
        spec, bias = self.spec, self.moving_bias.data if self.moving_bias else None
        if spec.top_groups == spec.groups:
            return bias
        scores = scores_of(logits.detach(), spec)
        offsets = (torch.zeros_like(scores) if bias is None else bias.expand_as(scores)).unflatten(1, (spec.groups, -1))
        merits = (scores.view_as(offsets) + offsets).topk(2).values.sum(2)
        worst = merits.topk(spec.groups - spec.top_groups, largest=False).indices
        return offsets.scatter(1, worst[:, :, None].expand(-1, -1, offsets.shape[2]), -torch.inf).flatten(1)

    def _balance(self, ledger: Ledger, rows: Tensor, routing: Routing) -> Tensor:
        """The Switch Transformer's loss (arXiv 2101.03961) over each row, counted once for each of the row's tokens."""
        counts = rows @ routing.picked  # [rows, experts]
        ledger.record(LOAD, self.layer, counts.sum(0))
        shares = shares_of(self.splits.context.sum(counts)) * (self.spec.top_k * self.spec.experts)
        loss = (rows @ routing.probabilities).flatten() @ shares.flatten()
        return ledger.add_loss(BALANCE_LOSS, self.layer, loss, routing.weights)
