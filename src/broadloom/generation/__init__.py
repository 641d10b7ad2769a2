"""Sampling from a model with a KV cache, and the long-context recall test."""
