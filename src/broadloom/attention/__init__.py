"""Causal attention that skips what its pattern doesn't read: dense, sliding-window and sparsely-sharded."""

from broadloom.attention.cache import KVCache
from broadloom.attention.huggingface import load_in_transformers
from broadloom.attention.interface import attention, attention_backend, prefill_attention
from broadloom.attention.patterns import BlockPattern, LocalStride, Pattern

__all__ = [
    "BlockPattern",
    "KVCache",
    "LocalStride",
    "Pattern",
    "attention",
    "attention_backend",
    "load_in_transformers",
    "prefill_attention",
]
