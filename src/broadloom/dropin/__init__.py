"""Sharded data parallelism for any `nn.Module`, in the user's own loop."""

from broadloom.dropin.api import shard, whole_weights
from broadloom.dropin.optimizers import clip_grad_norm_
from broadloom.dropin.state.dicts import full_state_dict
from broadloom.dropin.state.saving import load_sharded, save_sharded

__all__ = ["clip_grad_norm_", "full_state_dict", "load_sharded", "save_sharded", "shard", "whole_weights"]
