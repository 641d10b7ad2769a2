"""Prepares the kernels' arguments and launches them. Nothing here waits for the device."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from broadloom.attention.kernels.by_keys import attention_sum_segments
from broadloom.attention.kernels.choice import Launch, Request, fits_descriptor, plan_launch, view
from broadloom.attention.kernels.settings import Kernel
from broadloom.attention.kernels.tiles import FAR, Job, Kind, Statistics, seal_job
from broadloom.attention.kernels.work import block_table, cdiv, documents_of
from broadloom.attention.mask import Mask
from broadloom.attention.patterns import BlockPattern, LocalStride

SHORTEST_SEGMENT = 1024  # queries; a multiple of every step
LONG_ROW = 2048
ENOUGH_KEYS = 2**15  # over all heads: two tiles for each multiprocessor of an H100


def forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, mask: Mask, scale: float, cap: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of the scores as [batch, heads, tokens]."""
    out = q.new_empty(q.shape)
    lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32)
    with torch.cuda.device_of(q):
        Call(q, k, v, cu_seqlens, mask, scale, cap).forward(out, lse)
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
    heads = [q.shape[2], k.shape[2], v.shape[2]]
    grads = q.new_empty((*q.shape[:2], sum(heads), q.shape[3]))
    grad_q, grad_k, grad_v = grads.split(heads, dim=2)
    grad_out, lse = _with_whole_rows(grad_out), lse.contiguous()
    with torch.cuda.device_of(q):
        call = Call(q, k, v, cu_seqlens, mask, scale, cap)
        statistics = call.query_gradient(_with_whole_rows(out), lse, grad_out, grad_q)
        if (copies := _copies_to_fill_device(q, k, mask)) == 1:
            call.key_gradients(grad_out, statistics, grad_k, grad_v)
        else:
            k, v = k.repeat_interleave(copies, dim=2), v.repeat_interleave(copies, dim=2)
            parts = k.new_empty((2, *k.shape), dtype=torch.float32)
            Call(q, k, v, cu_seqlens, mask, scale, cap).key_gradients(grad_out, statistics, *parts)
            grads[:, :, heads[0] :] = parts.unflatten(3, (-1, copies)).sum(dim=4).movedim(0, 2).flatten(2, 3)
        if isinstance(mask.pattern, LocalStride):
            call.remote_gradients(mask.pattern, grad_out, statistics, grad_k, grad_v)
    return grads


def _copies_to_fill_device(q: Tensor, k: Tensor, mask: Mask) -> int:
    """With few KV heads, the tiles of keys are few and long. Copies of a head can each take part of its query heads."""
    group, rows = q.shape[2] // k.shape[2], k.shape[:3].numel()
    if mask.pattern is not None or k.shape[1] < LONG_ROW:
        return 1
    return next((copies for copies in range(1, group) if group % copies == 0 and rows * copies >= ENOUGH_KEYS), group)


class Call:
    """One call's inputs, with a method for each of its kernels."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, mask: Mask, scale: float, cap: float = 0.0
    ) -> None:
        self.q, self.k, self.v = _with_whole_rows(q), _with_whole_rows(k), _with_whole_rows(v)
        self.mask, self.scale, self.cap = mask, scale, cap
        self.window = min(mask.window or FAR.value, FAR.value)
        self.tokens, self.kv_heads = q.shape[1], k.shape[2]
        self.documents = documents_of(k, cu_seqlens)
        if isinstance(mask.pattern, BlockPattern) and k.shape[1] > mask.pattern.max_tokens:
            self.documents.check_longest(mask.pattern.max_tokens)

    def forward(self, out: Tensor, lse: Tensor) -> None:
        launch = self._plan("forward")
        work = self.documents.query_tiles(launch.tokens, self.k.shape[1] - self.tokens)
        inputs = launch.own(self.q), launch.streamed(self.k), launch.streamed(self.v)
        launch.run(self._job(launch, work), *inputs, view(out), lse)

    def query_gradient(self, out: Tensor, lse: Tensor, grad_out: Tensor, grad_q: Tensor) -> Statistics:
        launch = self._plan("queries", out, grad_out)
        columns = self.documents.aligned_total
        statistics = Statistics(lse.new_zeros((2 * self.q.shape[2], columns)), columns)
        inputs = launch.own(self.q), launch.streamed(self.k), launch.streamed(self.v)
        job = self._job(launch, self.documents.query_tiles(launch.tokens, 0))
        launch.run(job, *inputs, launch.own(out), launch.own(grad_out), view(grad_q), lse, statistics)
        return statistics

    def key_gradients(self, grad_out: Tensor, statistics: Statistics, grad_k: Tensor, grad_v: Tensor) -> None:
        pattern = self.mask.pattern
        brief = isinstance(pattern, LocalStride) and pattern.local_blocks <= 2 and pattern.dense_heads == 0
        launch = self._plan("keys", grad_out, brief=brief)
        job = self._job(launch, self.documents.key_tiles(launch.tokens))
        launch.run(job, *self._key_inputs(launch, grad_out, statistics), view(grad_k), view(grad_v), statistics.pointer)

    def remote_gradients(
        self, pattern: LocalStride, grad_out: Tensor, statistics: Statistics, grad_k: Tensor, grad_v: Tensor
    ) -> None:
        launch = self._plan("keys", grad_out, remote=True)
        shape, segment = launch.shape, self._segment(pattern)
        work, tiles = self.documents.remote_tiles(pattern, shape.rows, segment)
        if len(work) == 0:
            return
        partials = grad_k.new_empty((len(work), self.kv_heads, 2, shape.rows, shape.width), dtype=torch.float32)
        job = self._job(launch, work, segment)
        launch.run(job, *self._key_inputs(launch, grad_out, statistics), view(grad_k), view(grad_v), partials)
        attention_sum_segments[len(tiles) * self.kv_heads, shape.rows // 16](
            view(grad_k), view(grad_v), partials, seal_job(self._job(launch, tiles, segment)), replace(shape, step=16)
        )

    def _segment(self, pattern: LocalStride) -> int:
        """As short as it can be while the segments' fp32 sums take no more memory than q, or than k and v."""
        remote_keys = min(self.tokens // pattern.stride + (pattern.sink_blocks + 1) * pattern.block, self.tokens)
        affordable = self.tokens * max(self.q.shape[2], 2 * self.kv_heads) / (4 * remote_keys * self.kv_heads)
        segments = min(max(round(affordable), 1), 16)
        return cdiv(self.tokens, segments * SHORTEST_SEGMENT) * SHORTEST_SEGMENT

    def _key_inputs(self, launch: Launch, grad_out: Tensor, statistics: Statistics) -> tuple[Any, ...]:
        keys = launch.own(self.k), launch.own(self.v)
        return launch.streamed(self.q), *keys, launch.streamed(grad_out), launch.statistics(statistics)

    def _plan(self, kernel: Kernel, *others: Tensor, remote: bool = False, brief: bool = False) -> Launch:
        aligned = all(map(fits_descriptor, (self.q, self.k, self.v, *others)))
        group, pattern = self.q.shape[2] // self.kv_heads, self.mask.pattern
        kind: Kind = "dense" if pattern is None else "stripes" if isinstance(pattern, LocalStride) else "table"
        block = 128 if pattern is None else pattern.block
        dim, device = self.q.shape[3], self.q.device
        return plan_launch(Request(kernel, kind, block, dim, group, aligned, device, remote, brief, self.cap))

    def _job(self, launch: Launch, work: Tensor, segment: int = 0) -> Job:
        heads = self.q.shape[2] // launch.shape.stack if launch.owns_queries else self.kv_heads
        # Few heads at once suit the L2 cache, but a long tile that starts late leaves the other processors idle.
        enough = min(cdiv(512 if launch.owns_queries else 2048, len(work)), heads)
        together = next(count for count in range(enough, heads + 1) if heads % count == 0)
        pattern, cached = self._pattern(by_keys=not launch.owns_queries), self.k.shape[1] - self.tokens
        return Job(work, pattern, len(work), heads, together, self.window, self.tokens, cached, segment, self.scale)

    def _pattern(self, *, by_keys: bool) -> Tensor:
        pattern, first_head = self.mask.pattern, self.mask.first_head
        if isinstance(pattern, LocalStride):
            return self.documents.stripes(pattern, first_head, self.kv_heads, self.mask.total_heads)
        if isinstance(pattern, BlockPattern):
            return block_table(pattern, first_head, self.kv_heads, self.q.device, by_keys=by_keys)
        return self.documents.rows


def _with_whole_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()
