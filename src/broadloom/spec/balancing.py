"""How a run keeps its experts' loads even."""

from typing import NamedTuple

from broadloom.config.schema import Config
from broadloom.errors import ConfigError
from broadloom.spec.architecture import Architecture
from broadloom.spec.layers import Router

_BIAS_RATE = 0.001  # as DeepSeek-V3 and GLM-4.5 were trained


class Balancing(NamedTuple):
    loss_weight: float = 0.0
    bias_rate: float = 0.0


def routers_of(architecture: Architecture) -> dict[int, Router]:
    """By layer."""
    return {layer: router for layer, block in enumerate(architecture.blocks) for router in block.find(Router)}


def balancing_of(config: Config, architecture: Architecture) -> Balancing:
    """What the config leaves open is as the family has it, but a pretrained model is left alone unless it asks."""
    loss_weight, bias_rate = config.training.balance_loss, config.training.balance_bias_rate
    router, is_new = next(architecture.find(Router), None), config.model.pretrained is None
    if router is None:
        if loss_weight or bias_rate:
            key = "training.balance_loss" if loss_weight else "training.balance_bias_rate"
            raise ConfigError(key, "needs a model with experts, on native layers. Remove this key.")
        return Balancing()
    if bias_rate and not router.moving_bias:
        problem = f"a {architecture.model_type} model's routers have no such bias. Use training.balance_loss."
        raise ConfigError("training.balance_bias_rate", problem)
    if loss_weight is None:
        loss_weight = router.loss_weight if is_new or router.asks_for_loss else 0.0
    if bias_rate is None:
        bias_rate = _BIAS_RATE if is_new and router.moving_bias else 0.0
    return Balancing(loss_weight, bias_rate)
