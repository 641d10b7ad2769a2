"""Attention in plain torch that skips the same blocks as the kernels, for any device and floating-point type.

One KV head and one chunk of queries at a time, it gathers the keys that the chunk reads. The backward pass works the
probabilities out again, so memory stays linear in the length.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from broadloom.attention.mask import Mask, document_lengths
from broadloom.ops.dispatch import widened

CHUNK = 128  # queries; a multiple of every block size


@dataclass(frozen=True)
class Piece:
    """One chunk of one document's queries, under one KV head."""

    queries: slice
    heads: slice
    kv_head: int
    keys: Tensor  # token indices; those that only some of the queries read come last
    hidden: Tensor  # bool [queries, 1, those last keys]

    def rows(self, tensor: Tensor) -> Tensor:
        """From [batch, tokens, heads, dim] to [batch, queries * group, dim]."""
        return widened(tensor[:, self.queries, self.heads]).flatten(1, 2)

    def store_rows(self, tensor: Tensor, rows: Tensor) -> None:
        tensor[:, self.queries, self.heads] = rows.unflatten(1, (len(self.hidden), -1))

    def gather(self, tensor: Tensor) -> Tensor:
        """From [kv heads, batch, tokens, dim] to [batch, keys, dim]."""
        return tensor[self.kv_head].index_select(1, self.keys)

    def scores(self, queries: Tensor, keys: Tensor, cap: float) -> Tensor:
        scores = queries @ keys.mT
        if cap:
            scores.div_(cap).tanh_().mul_(cap)
        edge = scores.unflatten(1, (len(self.hidden), -1))[..., len(self.keys) - self.hidden.shape[2] :]
        edge.masked_fill_(self.hidden, -torch.inf)
        return scores


def forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, mask: Mask, scale: float, cap: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of the scores as [batch, heads, tokens]."""
    out = q.new_zeros(q.shape)
    lse = q.new_full((q.shape[0], q.shape[2], q.shape[1]), -torch.inf, dtype=wide_dtype(q))
    all_keys, all_values = _by_head(k), _by_head(v)
    for piece in _pieces(q, k, cu_seqlens, mask):
        scores = piece.scores(piece.rows(q) * scale, piece.gather(all_keys), cap)
        # A row that reads nothing has a peak of -inf and a total of 0. Any other row's total is at least 1.
        peak = scores.amax(dim=-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
        weights = scores.sub_(peak).exp_()
        total = weights.sum(dim=-1, keepdim=True)
        piece.store_rows(out, weights @ piece.gather(all_values) / total.clamp(min=1))
        piece.store_rows(lse.mT[..., None], peak + total.log())
    return out, lse


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seqlens: Tensor | None,
    mask: Mask,
    scale: float,
    cap: float = 0.0,
) -> Tensor:
    """The gradients of q, k and v, joined along the heads."""
    all_keys, all_values = _by_head(k), _by_head(v)
    grad_q, grad_k, grad_v = q.new_zeros(q.shape), torch.zeros_like(all_keys), torch.zeros_like(all_values)
    finite_lse = lse.mT[..., None].nan_to_num(nan=torch.nan, neginf=0)
    for piece in _pieces(q, k, cu_seqlens, mask):
        queries, keys, grad_rows = piece.rows(q) * scale, piece.gather(all_keys), piece.rows(grad_out)
        scores = piece.scores(queries, keys, cap)
        slope = (1 - (scores / cap).square()).clamp_(min=0) if cap else None
        weights = scores.sub_(piece.rows(finite_lse)).exp_()
        delta = (grad_rows * piece.rows(out)).sum(dim=-1, keepdim=True)
        grad_scores = (grad_rows @ piece.gather(all_values).mT).sub_(delta).mul_(weights)
        if slope is not None:
            grad_scores *= slope
        piece.store_rows(grad_q, grad_scores @ keys * scale)
        grad_k[piece.kv_head].index_add_(1, piece.keys, grad_scores.mT @ queries)
        grad_v[piece.kv_head].index_add_(1, piece.keys, weights.mT @ grad_rows)
    return torch.cat([grad_q, grad_k.movedim(0, 2).to(q.dtype), grad_v.movedim(0, 2).to(q.dtype)], dim=2).contiguous()


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _by_head(tensor: Tensor) -> Tensor:
    """Torch gathers rows quickly only from a contiguous tensor."""
    return widened(tensor).movedim(2, 0).contiguous()


def _pieces(q: Tensor, k: Tensor, cu_seqlens: Tensor | None, mask: Mask) -> Iterator[Piece]:
    tokens, kv_heads = k.shape[1:3]
    group, cached = q.shape[2] // kv_heads, tokens - q.shape[1]
    lengths = [tokens] if cu_seqlens is None else document_lengths(cu_seqlens, tokens)
    if mask.pattern is not None:
        mask.pattern.check(mask.total_heads, max(lengths, default=0))
    for start, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
        for chunk in range(cached - cached % CHUNK, length, CHUNK):
            first, stop = max(chunk, cached), min(chunk + CHUNK, length)
            queries = slice(start + first - cached, start + stop - cached)
            for head, (keys, hidden) in enumerate(_keys_read(mask, kv_heads, first, stop)):
                if len(keys):
                    heads = slice(head * group, (head + 1) * group)
                    yield Piece(queries, heads, head, (start + keys).to(q.device), hidden[:, None].to(q.device))


def _keys_read(mask: Mask, kv_heads: int, first: int, stop: int) -> Iterator[tuple[Tensor, Tensor]]:
    """By KV head, the keys of the queries from `first` up to `stop`, and which of the last ones each can't see."""
    window, block = mask.window or stop, mask.pattern.block if mask.pattern else CHUNK
    queries, keys = torch.arange(first, stop)[:, None], torch.arange(max(first - window + 1, 0), stop)
    blocks, heads = torch.arange((stop - 1) // block + 1), mask.first_head + torch.arange(kv_heads)
    kept = torch.ones(kv_heads, 1, len(blocks), dtype=torch.bool)  # [kv heads, the chunk's blocks, key blocks]
    if mask.pattern:
        kept = mask.pattern.keeps(heads[:, None, None], blocks[first // block :, None], blocks, mask.total_heads)
    key_blocks, query_blocks = keys // block, queries[:, 0] // block - first // block
    read_by_all = kept.all(dim=1)[:, key_blocks] & ((keys <= first) & (keys >= stop - window))
    on_edge = kept.any(dim=1)[:, key_blocks] & ~read_by_all
    for head in range(kv_heads):
        edge = keys[on_edge[head]]
        skipped = ~kept[head][:, edge // block].index_select(0, query_blocks)
        yield torch.cat([keys[read_by_all[head]], edge]), skipped | (edge > queries) | (edge <= queries - window)
