"""Sharded data parallelism for any `nn.Module`, in the user's own loop."""

from broadloom.engine.dropin.api import shard, whole_weights
from broadloom.engine.dropin.optimizers import clip_grad_norm_
from broadloom.engine.dropin.saving import load_sharded, save_sharded
from broadloom.engine.dropin.whole import full_state_dict

__all__ = ["clip_grad_norm_", "full_state_dict", "load_sharded", "save_sharded", "shard", "whole_weights"]
