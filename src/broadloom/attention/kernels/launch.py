"""Prepares the kernels' arguments and launches them. Nothing here waits for the device."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from broadloom.attention.kernels import by_keys, by_queries, settings
from broadloom.attention.kernels.settings import Kernel, Tiling
from broadloom.attention.kernels.tiles import FAR, Shape, Statistics, View
from broadloom.attention.kernels.work import block_table, documents_of
from broadloom.attention.mask import Mask
from broadloom.attention.patterns import BlockPattern, LocalStride

SHORTEST_SEGMENT = 1024  # queries; a multiple of every step


def forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, mask: Mask, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of the scores as [batch, heads, tokens]."""
    out = q.new_empty(q.shape)
    lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32)
    with torch.cuda.device_of(q):
        Call(q, k, v, cu_seqlens, mask, scale).forward(out, lse)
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
) -> Tensor:
    """The gradients of q, k and v, joined along the heads."""
    heads = [q.shape[2], k.shape[2], v.shape[2]]
    grads = q.new_empty((*q.shape[:2], sum(heads), q.shape[3]))
    grad_q, grad_k, grad_v = grads.split(heads, dim=2)
    grad_out, lse = _with_whole_rows(grad_out), lse.contiguous()
    with torch.cuda.device_of(q):
        call = Call(q, k, v, cu_seqlens, mask, scale)
        statistics = call.query_gradient(_with_whole_rows(out), lse, grad_out, grad_q)
        call.key_gradients(grad_out, statistics, grad_k, grad_v)
        if isinstance(mask.pattern, LocalStride):
            call.add_remote_gradients(mask.pattern, grad_out, statistics, grad_k, grad_v)
    return grads


class Call:
    """One call's inputs, with a method for each of its kernels."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, mask: Mask, scale: float) -> None:
        self.q, self.k, self.v = _with_whole_rows(q), _with_whole_rows(k), _with_whole_rows(v)
        self.mask, self.scale = mask, scale
        self.window = min(mask.window or FAR.value, FAR.value)
        self.tokens, self.kv_heads = q.shape[1], k.shape[2]
        self.documents = documents_of(k, cu_seqlens)
        if isinstance(mask.pattern, BlockPattern) and k.shape[1] > mask.pattern.max_tokens:
            self.documents.check_longest(mask.pattern.max_tokens)

    def forward(self, out: Tensor, lse: Tensor) -> None:
        shape, tiling = self._configure("forward", self.k, self.v)
        cached = self.k.shape[1] - self.tokens
        work = self.documents.query_tiles(shape.rows // shape.stack, cached)
        tensors = (_view(self.q), _source(self.k, shape), _source(self.v, shape), _view(out), lse)
        self._launch(by_queries.attention_forward, shape, tiling, tensors, work, self.tokens, cached, self.scale)

    def query_gradient(self, out: Tensor, lse: Tensor, grad_out: Tensor, grad_q: Tensor) -> Statistics:
        columns = self.documents.aligned_total
        statistics = Statistics(lse.new_zeros((self.q.shape[2], 2, columns)), columns)
        shape, tiling = self._configure("queries", self.k, self.v)
        work = self.documents.query_tiles(shape.rows // shape.stack, 0)
        inputs = (_view(self.q), _source(self.k, shape), _source(self.v, shape), _view(out), _view(grad_out))
        tensors = (*inputs, _view(grad_q), lse, statistics)
        self._launch(by_queries.attention_query_gradient, shape, tiling, tensors, work, self.tokens, self.scale)
        return statistics

    def key_gradients(self, grad_out: Tensor, statistics: Statistics, grad_k: Tensor, grad_v: Tensor) -> None:
        pattern = self.mask.pattern
        narrow = isinstance(pattern, LocalStride) and pattern.local_blocks * pattern.block <= 256
        shape, tiling = self._configure("narrow_keys" if narrow else "keys", self.q, grad_out)
        tensors = (*self._key_inputs(grad_out, shape), _view(grad_k), _view(grad_v), statistics)
        work = self.documents.key_tiles(shape.rows)
        self._launch(by_keys.attention_key_gradients, shape, tiling, tensors, work, self.scale)

    def add_remote_gradients(
        self, pattern: LocalStride, grad_out: Tensor, statistics: Statistics, grad_k: Tensor, grad_v: Tensor
    ) -> None:
        shape, tiling = self._configure("keys", self.q, grad_out)
        segment = self._segment(pattern)
        work, tiles = self.documents.remote_tiles(pattern, shape.rows, segment)
        if len(work) == 0:
            return
        partials = grad_k.new_empty((len(work), self.kv_heads, 2, shape.rows, shape.width), dtype=torch.float32)
        tensors = (*self._key_inputs(grad_out, shape), partials, statistics)
        self._launch(by_keys.attention_remote_gradients, shape, tiling, tensors, work, segment, self.scale)
        shape, stripes = replace(shape, step=16), self._pattern(by_keys=True)
        by_keys.attention_add_remote[len(tiles), self.kv_heads, shape.rows // shape.step](
            _view(grad_k), _view(grad_v), partials, tiles, stripes, 1, self.window, segment, shape
        )

    def _segment(self, pattern: LocalStride) -> int:
        """As short as it can be while the segments' fp32 sums take no more memory than q, or than k and v."""
        remote_keys = min(self.tokens // pattern.stride + (pattern.sink_blocks + 1) * pattern.block, self.tokens)
        affordable = self.tokens * max(self.q.shape[2], 2 * self.kv_heads) / (4 * remote_keys * self.kv_heads)
        segments = min(max(round(affordable), 1), 16)
        return cdiv(self.tokens, segments * SHORTEST_SEGMENT) * SHORTEST_SEGMENT

    def _key_inputs(self, grad_out: Tensor, shape: Shape) -> tuple[Any, ...]:
        return _source(self.q, shape), _view(self.k), _view(self.v), _source(grad_out, shape)

    def _configure(self, kernel: Kernel, *streamed: Tensor) -> tuple[Shape, Tiling]:
        """The table's tiling, cut down where a tile or a step must lie within one block of the pattern."""
        pattern, dim, group = self.mask.pattern, self.q.shape[3], self.q.shape[2] // self.kv_heads
        width, hopper = max(next_power_of_2(dim), 16), _is_hopper(self.q.device)
        tiling = settings.tiling(kernel, width, sparse=pattern is not None, hopper=hopper)
        owns_queries, listed = kernel in ("forward", "queries"), isinstance(pattern, BlockPattern)
        stack = min(group & -group, tiling.rows // 16) if owns_queries else 1
        block = 128 if pattern is None else pattern.block
        if listed and tiling.rows > block * stack:
            tiling = replace(tiling, rows=block * stack, warps=4, stages=2, registers=None)
        step = min(tiling.step, block) if owns_queries or listed else tiling.step
        shape = Shape(
            kind="dense" if pattern is None else "table" if listed else "stripes",
            block=block,
            dim=dim,
            width=width,
            group=group,
            stack=stack,
            rows=tiling.rows,
            step=step,
            descriptors=hopper and all(_fits_descriptor(tensor) for tensor in streamed),
            variant=tiling.variant,
            resident=tiling.resident and self.q.is_cuda,
        )
        return shape, tiling

    def _pattern(self, *, by_keys: bool) -> Tensor | None:
        pattern, first_head = self.mask.pattern, self.mask.first_head
        if isinstance(pattern, LocalStride):
            return self.documents.stripes(pattern, first_head, self.kv_heads, self.mask.total_heads)
        if isinstance(pattern, BlockPattern):
            return block_table(pattern, first_head, self.kv_heads, self.q.device, by_keys=by_keys)
        return None

    def _launch(
        self, kernel: Any, shape: Shape, tiling: Tiling, tensors: tuple[Any, ...], work: Tensor, *numbers: float
    ) -> None:
        owns_keys = kernel not in (by_queries.attention_forward, by_queries.attention_query_gradient)
        heads = self.kv_heads if owns_keys else self.q.shape[2] // shape.stack
        enough = min(cdiv(tiling.programs, len(work)), heads)
        together = next(count for count in range(enough, heads + 1) if heads % count == 0)
        options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
        if tiling.registers is not None:
            options["maxnreg"] = tiling.registers
        kernel[len(work) * together, heads // together](
            *tensors, work, self._pattern(by_keys=owns_keys), together, self.window, *numbers, shape, **options
        )


@cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.cuda is not None and torch.cuda.get_device_capability(device)[0] == 9


def _with_whole_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _strides(tensor: Tensor) -> list[int]:
    """An axis of one element may have any stride. A fixed one keeps it from costing alignment or a new compilation."""
    return [stride if size > 1 else 16 for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False)]


def _view(tensor: Tensor) -> View:
    return View(tensor, *_strides(tensor))


def _fits_descriptor(tensor: Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0 and all(stride > 0 and stride % 8 == 0 for stride in _strides(tensor))


def _source(tensor: Tensor, shape: Shape) -> View | TensorDescriptor:
    if not shape.descriptors:
        return _view(tensor)
    batch, tokens, heads, dim = tensor.shape
    batch_stride, token_stride, head_stride = _strides(tensor)
    strides = [batch_stride, head_stride, token_stride, 1]
    return TensorDescriptor(tensor, [batch, heads, tokens, dim], strides, [1, 1, shape.step, shape.width])
