"""Triton kernels. Each launcher has the name and the signature of its reference, one package up."""
