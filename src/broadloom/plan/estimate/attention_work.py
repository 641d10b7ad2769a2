"""How many (query, key) pairs attention really reads, for MFU and for the planner."""

from collections import Counter
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from broadloom.config.schema import SparseAttentionConfig
from broadloom.spec.architecture import Architecture


def attended_pairs(architecture: Architecture, lengths: ArrayLike) -> float:
    """Pairs in documents of these lengths, summed over all layers and query heads.

    A token paired with itself counts half, so dense attention comes to half the square. A pair costs
    `4 * head_dim` FLOPs forward, and three times that with the backward pass.
    """
    sizes = np.asarray(lengths, dtype=np.int64).ravel()
    # A power of two, so that a run's steps share a few tables.
    longest = 1 << int(sizes.max(initial=0)).bit_length()
    kinds = Counter(
        (architecture.sparse if architecture.is_sparse(layer) else None, architecture.window_of(layer))
        for layer in range(architecture.layers)
    )
    per_head = sum(
        layers * _pairs_by_length(sparse, window, architecture.kv_heads, longest)[sizes].sum()
        for (sparse, window), layers in kinds.items()
    )
    return float(per_head * architecture.heads)


@lru_cache(maxsize=32)
def _pairs_by_length(
    sparse: SparseAttentionConfig | None, window: int | None, kv_heads: int, longest: int
) -> NDArray[np.float64]:
    """For each document length up to `longest`, its pairs in one layer, as a mean over the heads."""
    queries = np.arange(longest)
    oldest = np.zeros_like(queries) if window is None else np.maximum(queries - window + 1, 0)
    keys = queries - oldest + 0.5
    if sparse is not None:
        sparse_heads = range(kv_heads - sparse.dense_heads)
        keys -= sum(_skipped_keys(sparse, head, kv_heads, oldest) for head in sparse_heads) / kv_heads
    return np.concatenate([[0.0], keys.cumsum()])


def _skipped_keys(
    sparse: SparseAttentionConfig, head: int, kv_heads: int, oldest: NDArray[np.int64]
) -> NDArray[np.int64]:
    """For each query, the keys from its `oldest` on that this head leaves out."""
    blocks = np.arange(len(oldest)) // sparse.block
    head_step = max(1, sparse.stride // kv_heads) if sparse.head_step is None else sparse.head_step
    dropped = (blocks >= sparse.sink_blocks) & ((blocks + head * head_step + sparse.offset) % sparse.stride != 0)
    dropped_before = np.concatenate([[0], dropped.cumsum()])
    first_local = np.maximum((blocks - sparse.local_blocks + 1) * sparse.block, oldest)
    return dropped_before[first_local] - dropped_before[oldest]
