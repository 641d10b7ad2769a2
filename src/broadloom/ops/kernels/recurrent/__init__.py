"""Kernels of `ops.recurrent`."""
