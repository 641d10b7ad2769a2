"""Fused operations. Each module holds an op and its plain reference; `kernels` holds its namesake in Triton."""

from broadloom.ops.activation import gelu, swiglu
from broadloom.ops.dispatch import uses_kernels
from broadloom.ops.embedding import embed
from broadloom.ops.feed_forward import gated_feed_forward
from broadloom.ops.logits.head import (
    Vocabulary,
    cross_entropy,
    custom_losses,
    distillation,
    policy_gradient,
    token_losses,
)
from broadloom.ops.mixture.experts import gated_experts
from broadloom.ops.mixture.grouped import Groups, combine, group_by_expert, spread
from broadloom.ops.mixture.linear import grouped_linear
from broadloom.ops.mixture.ranks import group_by_rank, pack, unpack
from broadloom.ops.mixture.routing import route
from broadloom.ops.norm import add_norm
from broadloom.ops.optim.compact import descend, nesterov, stored_adamw
from broadloom.ops.optim.offloaded import halve_master, offloaded_adamw, restore_master
from broadloom.ops.optim.optimizer import AdamWStep, adamw, squared_norm
from broadloom.ops.optim.orthogonal import orthogonalise
from broadloom.ops.products import linear
from broadloom.ops.recomputation import recomputing_activations
from broadloom.ops.recurrent.convolution import convolve
from broadloom.ops.recurrent.delta_rule import delta_rule
from broadloom.ops.recurrent.gated_norm import gated_norm
from broadloom.ops.rotary import HeadNorms, Rotation, split_and_rotate
from broadloom.ops.rotated_product import rotated_heads
from broadloom.ops.weight import Backlog, Gain, OnePlus, Weight

__all__ = [
    "AdamWStep",
    "Backlog",
    "Gain",
    "Groups",
    "HeadNorms",
    "OnePlus",
    "Rotation",
    "Vocabulary",
    "Weight",
    "adamw",
    "add_norm",
    "combine",
    "convolve",
    "cross_entropy",
    "custom_losses",
    "delta_rule",
    "descend",
    "distillation",
    "embed",
    "gated_experts",
    "gated_feed_forward",
    "gated_norm",
    "gelu",
    "group_by_expert",
    "group_by_rank",
    "grouped_linear",
    "halve_master",
    "linear",
    "nesterov",
    "offloaded_adamw",
    "orthogonalise",
    "pack",
    "policy_gradient",
    "recomputing_activations",
    "restore_master",
    "rotated_heads",
    "route",
    "split_and_rotate",
    "spread",
    "squared_norm",
    "stored_adamw",
    "swiglu",
    "token_losses",
    "unpack",
    "uses_kernels",
]
