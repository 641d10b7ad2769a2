"""Kernels of `ops.logits`."""
