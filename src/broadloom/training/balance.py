"""Keeps the experts' loads even, with a loss or a moving bias, and measures them. No layout changes either."""

from dataclasses import replace

import torch
from torch import Tensor

from broadloom.engine.engine import Engine
from broadloom.model.batch import Ledger
from broadloom.model.layers.router import BALANCE_LOSS, LOAD
from broadloom.plan.job import Job
from broadloom.spec.balancing import balancing_of, routers_of
from broadloom.training.batches import MicroBatch


class Balancer:
    def __init__(self, job: Job, engine: Engine) -> None:
        self._engine, self._routers = engine, routers_of(job.architecture)
        self._settings = balancing_of(job.config, job.architecture)
        self.loads: dict[int, Tensor] = {}  # by layer, the tokens that each expert got in the last step

    def open_ledgers(self, micro_batches: list[MicroBatch], tokens: int) -> list[MicroBatch]:
        """For a step of so many tokens. The loss is a mean over them, and over the layers."""
        self._scale = 1 / (max(1, tokens) * len(self._routers))
        self._ledgers = [Ledger({BALANCE_LOSS: self._settings.loss_weight * self._scale}) for _ in micro_batches]
        pairs = zip(micro_batches, self._ledgers, strict=True)
        return [replace(batch, inputs=replace(batch.inputs, ledger=ledger)) for batch, ledger in pairs]

    def finish_step(self, norm: Tensor) -> dict[str, Tensor]:
        """Move the biases, unless the gradient's norm isn't finite, and return the metrics. Every rank calls this."""
        experts = max(router.experts for router in self._routers.values())
        totals = torch.zeros(len(self._routers), experts + 1, dtype=torch.float64, device=norm.device)
        for total, layer in zip(totals, self._routers, strict=True):
            if terms := [ledger.values for ledger in self._ledgers if (LOAD, layer) in ledger.values]:
                total[:-1] = torch.stack([values[LOAD, layer] for values in terms]).sum(0, dtype=total.dtype)
                total[-1] = torch.stack([values[BALANCE_LOSS, layer] for values in terms]).sum()
        loads, losses = self._engine.world.everyone.sum(totals).split([experts, 1], dim=1)
        self.loads = dict(zip(self._routers, loads, strict=True))
        mean = loads.mean(1, keepdim=True)
        if self._settings.bias_rate:
            self._move_biases(torch.sign(mean - loads) * norm.isfinite() * self._settings.bias_rate)
        relative = loads / mean.clamp(min=1e-9)
        return {
            BALANCE_LOSS: losses.sum() * self._scale,
            "busiest_expert": relative.max(),
            "idle_experts": (loads == 0).sum(),
        }

    def _move_biases(self, moves: Tensor) -> None:
        """Towards the experts that got less than their share (Wang et al., arXiv 2408.15664)."""
        for layer, move in zip(self._routers, moves, strict=True):
            if block := self._engine.modules.get(layer + 1):
                block.feed_forward.layer.router.moving_bias.data.add_(move)
