"""Kernels of `ops.mixture`."""
