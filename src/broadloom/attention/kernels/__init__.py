"""The Triton kernels, imported only when a call needs them.

The softmax is computed online as in FlashAttention-2 (arXiv 2307.08691). The backward pass has no atomics, so it is
bitwise repeatable: one kernel owns each tile of queries, and another each tile of keys.
"""
