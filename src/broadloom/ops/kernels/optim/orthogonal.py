"""The kernel of `ops.optim.orthogonal`: a symmetric product for Hopper, which works out one triangle and mirrors it."""

import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.launch import cdiv, is_hopper_bf16
from broadloom.ops.kernels.tiling import ROWS, STEP, tiled
from broadloom.ops.optim import orthogonal

_LEAST_TILES = 4  # along a side. With fewer, the diagonal is most of the triangle.


def gram(x: Tensor, of_columns: bool, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    count, side, depth = x.mT.shape if of_columns else x.shape
    tiles = cdiv(side, ROWS.value)
    if tiles < _LEAST_TILES or side % 8 or depth % 8 or not is_hopper_bf16(x.device, x.dtype):
        return orthogonal.gram.__wrapped__(x, of_columns, alpha, beta)  # type: ignore[attr-defined]
    result = x.new_empty(count, side, side)
    _gram[tiles * (tiles + 1) // 2, count](
        tiled(x, 1, STEP, ROWS) if of_columns else tiled(x, 1, ROWS, STEP), tiled(x, 1, ROWS, ROWS) if beta else None,
        tiled(result, 1, ROWS, ROWS), depth, float(alpha), float(beta), of_columns, num_warps=4, num_stages=3,
    )  # fmt: skip
    return result


@triton.jit
def _gram(x, added, result, depth, alpha, beta, OF_COLUMNS: tl.constexpr):
    tile, matrix = tl.program_id(0), tl.program_id(1)
    row = ((tl.sqrt(8.0 * tile + 2) - 1) / 2).to(tl.int32)  # rows of the lower triangle start at triangular numbers
    top, left = row * ROWS, (tile - row * (row + 1) // 2) * ROWS
    total = tl.zeros((ROWS, ROWS), tl.float32)
    for start in range(0, depth, STEP):
        if OF_COLUMNS:
            first = x.load([matrix, start, top]).reshape(STEP, ROWS).T
            second = x.load([matrix, start, left]).reshape(STEP, ROWS)
        else:
            first = x.load([matrix, top, start]).reshape(ROWS, STEP)
            second = x.load([matrix, left, start]).reshape(ROWS, STEP).T
        total = tl.dot(first, second, total)
    if added is not None:
        total = alpha * total + beta * added.load([matrix, top, left]).reshape(ROWS, ROWS).to(tl.float32)
    rounded = total.to(result.dtype)
    result.store([matrix, top, left], rounded.reshape(1, ROWS, ROWS))
    if top != left:
        result.store([matrix, left, top], rounded.T.reshape(1, ROWS, ROWS))
