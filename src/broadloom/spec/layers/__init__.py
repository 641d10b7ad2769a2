"""Each kind of layer as frozen data: its parameters, its cost, and the layouts that it can't take."""

from broadloom.spec.layers.attention import Attention
from broadloom.spec.layers.base import Layer, Obstacle, Ranks
from broadloom.spec.layers.block import Block, Branch
from broadloom.spec.layers.delta_net import DeltaNet
from broadloom.spec.layers.experts import Experts, Router
from broadloom.spec.layers.feed_forward import FeedForward
from broadloom.spec.layers.linear import Linear, Matmul
from broadloom.spec.layers.module import Module
from broadloom.spec.layers.norm import Norm
from broadloom.spec.layers.vocabulary import Embedding, Head

__all__ = [
    "Attention",
    "Block",
    "Branch",
    "DeltaNet",
    "Embedding",
    "Experts",
    "FeedForward",
    "Head",
    "Layer",
    "Linear",
    "Matmul",
    "Module",
    "Norm",
    "Obstacle",
    "Ranks",
    "Router",
]
