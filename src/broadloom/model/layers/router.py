"""A router: which experts each token goes to, and with what weights."""

import torch
from torch import Tensor

from broadloom import ops
from broadloom.model.batch import Batch, Ledger
from broadloom.model.layers.base import Scope
from broadloom.ops.dispatch import widened
from broadloom.spec import layers as specs

BALANCE_LOSS, LOAD = "balance_loss", "expert_load"  # in the ledger


class Router:
    def __init__(self, spec: specs.Router, scope: Scope) -> None:
        self.spec, self.splits, self.layer = spec, scope.splits, scope.unit.index - 1
        self.weight, self.bias = scope[f"{spec.name}.weight"], scope[f"{spec.name}.bias"] if spec.bias else None
        self.moving_bias = scope[spec.moving_bias] if spec.moving_bias else None

    def __call__(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The experts and their fp32 weights, both [tokens, top_k]. Padding goes to none, which is -1."""
        spec, logits = self.spec, self._logits(x)
        scores = logits.softmax(1) if spec.scoring == "softmax" else logits.sigmoid()
        chosen = self._choose(scores.detach())
        weights = scores.gather(1, chosen)
        if spec.normalised:
            weights = _shares(weights)
        if batch.rows is not None:
            if batch.ledger and self.splits.tensor.rank == 0:  # all tensor ranks route the same tokens
                weights = self._balance(batch.ledger, batch.rows.to(scores.dtype), scores, chosen, weights)
            chosen = chosen.where(batch.rows.any(0)[:, None], -1)
        return chosen.int(), weights if spec.scale == 1 else weights * spec.scale

    def _logits(self, x: Tensor) -> Tensor:
        if self.spec.fp32:
            return widened(x) @ widened(self.weight.tensor(x)).T
        return widened(ops.linear(x, self.weight, self.bias))

    def _choose(self, scores: Tensor) -> Tensor:
        spec = self.spec
        if self.moving_bias:
            scores = scores + self.moving_bias.data
        if spec.top_groups < spec.groups:
            grouped = scores.unflatten(1, (spec.groups, -1))
            worst = grouped.topk(2).values.sum(2).topk(spec.groups - spec.top_groups, largest=False).indices
            scores = grouped.scatter(1, worst[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
        return scores.topk(spec.top_k, sorted=False).indices

    def _balance(self, ledger: Ledger, rows: Tensor, scores: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The Switch Transformer's loss (arXiv 2101.03961) over each row, counted once for each of the row's tokens."""
        counts = rows @ torch.zeros_like(scores).scatter_(1, chosen, 1.0)  # [rows, experts]
        ledger.record(LOAD, self.layer, counts.sum(0))
        shares = _shares(self.splits.context.sum(counts)) * (self.spec.top_k * self.spec.experts)
        probabilities = scores if self.spec.scoring == "softmax" else _shares(scores)
        return ledger.add_loss(BALANCE_LOSS, self.layer, (rows @ probabilities * shares).sum(), weights)


def _shares(x: Tensor) -> Tensor:
    return x / (x.sum(1, keepdim=True) + 1e-20)
