"""Kernels of `ops.optim`."""
