"""The learning rate, as a function of the step and the config alone."""

import math

from broadloom.config.schema import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """For `step` from 1 to `steps`. A decay starts at the peak and meets the floor as the last step ends."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    decay_steps = steps - config.warmup_steps
    if config.schedule == "wsd":
        decay_steps = min(decay_steps, config.decay_steps or max(1, steps // 10))
    left = (steps - step + 1) / decay_steps
    if config.schedule == "constant" or left >= 1:
        return config.lr
    height = (1 - math.cos(math.pi * left)) / 2 if config.schedule == "cosine" else left
    return config.min_lr + (config.lr - config.min_lr) * height
