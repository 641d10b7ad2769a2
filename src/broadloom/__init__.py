"""Pretrain, fine-tune and align language models, on a CPU, one GPU or a cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from broadloom.comm.carveout import carveout
    from broadloom.config import Config, load_config
    from broadloom.dropin import (
        clip_grad_norm_,
        full_state_dict,
        load_sharded,
        save_sharded,
        shard,
        whole_weights,
    )
    from broadloom.dropin.fsdp import fully_shard
    from broadloom.dropin.trainer import ShardedTrainer as ShardedTrainer
    from broadloom.errors import BroadloomError
    from broadloom.serving.loading import generate, load_generator
    from broadloom.training.launch import train
    from broadloom.training.parts import Event, Result, token_objective

__all__ = [
    "BroadloomError",
    "Config",
    "Event",
    "Result",
    "carveout",
    "clip_grad_norm_",
    "full_state_dict",
    "fully_shard",
    "generate",
    "load_config",
    "load_generator",
    "load_sharded",
    "save_sharded",
    "shard",
    "token_objective",
    "train",
    "whole_weights",
]

# Each name is imported on first use, so that `--help` and a mistake in a config don't wait for torch.
_HOMES = {
    "BroadloomError": "errors",
    "Config": "config",
    "load_config": "config",
    "generate": "serving.loading",
    "load_generator": "serving.loading",
    "train": "training.launch",
    "token_objective": "training.parts",
    "Event": "training.parts",
    "Result": "training.parts",
    "shard": "dropin",
    "clip_grad_norm_": "dropin",
    "full_state_dict": "dropin",
    "save_sharded": "dropin",
    "load_sharded": "dropin",
    "whole_weights": "dropin",
    "carveout": "comm.carveout",
    "fully_shard": "dropin.fsdp",
    "ShardedTrainer": "dropin.trainer",  # not in __all__, because it needs transformers
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
