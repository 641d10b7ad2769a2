"""Kernels of `ops.quantised`."""
