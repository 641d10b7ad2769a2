"""The learning rate, as a function of the step and the config alone."""

import math

from broadloom.config.schema import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """For `step` from 1 to `steps`. A decay starts at the peak and meets the floor as the last step ends."""
    warmup = config.warmup_steps or math.ceil(config.warmup_ratio * steps)
    if step <= warmup:
        return config.lr * step / warmup
    decay_steps = steps - warmup
    if config.schedule == "wsd":
        decay_steps = min(decay_steps, config.decay_steps or max(1, steps // 10))
    left = (steps - step + 1) / decay_steps
    if config.schedule == "constant" or left >= 1:
        return config.lr
    height = (1 - math.cos(math.pi * left)) / 2 if config.schedule == "cosine" else left
    return config.min_lr + (config.lr - config.min_lr) * height
