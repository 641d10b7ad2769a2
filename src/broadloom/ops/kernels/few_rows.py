"""Products of a few rows with a large matrix, as in a step of decoding, for Hopper.

Reading the matrix is all the work, and a step is hundreds of such short kernels, between which memory stands idle. So
RoPE and SwiGLU run inside the product, and each kernel starts before the one ahead of it has ended (programmatic
dependent launch).
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.activation import Curve
from broadloom.ops.kernels.activation import gated
from broadloom.ops.kernels.launch import is_hopper_bf16
from broadloom.ops.rotary import Rotation

ROWS = tl.constexpr(16)
DEEPEST = 4096  # on an H100 at 8,192, cuBLAS takes 16 µs by splitting the sum, and this kernel 18
ENOUGH_PROGRAMS = 96


def are_few(rows: int, like: Tensor) -> bool:
    return rows <= ROWS.value and is_hopper_bf16(like.device, like.dtype)


def suits(x: Tensor, matrix: Tensor) -> bool:
    if not (x.ndim == 2 and are_few(len(x), x) and matrix.is_contiguous() and matrix.data_ptr() % 16 == 0):
        return False
    return len(matrix) % 64 == 0 and x.shape[1] % 64 == 0 and x.shape[1] <= DEEPEST


def early_launch(rows: int, like: Tensor) -> dict[str, bool]:
    """The launch options of a kernel that calls `let_next_start` and `wait_for_previous`."""
    return {"EARLY": True, "launch_pdl": True} if like.is_cuda and are_few(rows, like) else {"EARLY": False}


def product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return _launch(x, matrix, len(matrix) // 2, bias=bias)


def product_then_swiglu(x: Tensor, up: Tensor, curve: Curve) -> tuple[Tensor, Tensor]:
    result = x.new_empty((len(x), len(up) // 2))
    return _launch(x, up, len(up) // 2, result=result, CURVE=curve), result


def product_then_rotate(x: Tensor, matrix: Tensor, rotation: Rotation, turned: int) -> Tensor:
    pairs, angles = rotation.cos.shape[1], {"cosines": rotation.cos.contiguous(), "sines": rotation.sin.contiguous()}
    return _launch(x, matrix, pairs, **angles, TURNED=turned * pairs).unflatten(1, (-1, 2 * pairs))


def _launch(x: Tensor, matrix: Tensor, apart: int, **epilogue: Any) -> Tensor:
    (width, depth), out = matrix.shape, x.new_empty((len(x), len(matrix)))
    columns = next((columns for columns in (64, 32) if width // columns >= ENOUGH_PROGRAMS), 16)
    step, stages = (128, 5) if columns == 64 else (256, 6)
    _product[(width // columns,)](
        x.contiguous(), matrix, out, len(x), WIDTH=width, DEPTH=depth, APART=apart, COLUMNS=columns, STEP=step,
        **dict.fromkeys(["bias", "result", "cosines", "sines", "CURVE", "TURNED"]) | epilogue,
        **early_launch(len(x), x), num_stages=stages,
    )  # fmt: skip
    return out


@triton.jit
def let_next_start(EARLY: tl.constexpr):
    if EARLY:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def wait_for_previous(EARLY: tl.constexpr):
    """A kernel that was launched early must call this before it reads or writes anything."""
    if EARLY:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x, matrix, out, tokens, bias, result, cosines, sines, CURVE: tl.constexpr, TURNED: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, APART: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Outputs come in pairs, APART from each other: a gate and its up, or two channels that turn together."""
    let_next_start(EARLY)
    wait_for_previous(EARLY)

    token, place = tl.arange(0, ROWS)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    column = place // (2 * APART) * (2 * APART) + place // 2 % APART + place % 2 * APART
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for start in range(0, DEPTH, STEP):
        inner = start + tl.arange(0, STEP)[None, :]
        weights = tl.load(matrix + column[:, None] * DEPTH + inner, inner < DEPTH, 0.0)
        total = tl.dot(weights, tl.load(x + token * DEPTH + inner, (token < tokens) & (inner < DEPTH), 0.0).T, total)
    if bias is not None:
        total += tl.load(bias + column)[:, None].to(tl.float32)

    first, second = total.T.to(out.dtype.element_ty).to(tl.float32).reshape(ROWS, COLUMNS // 2, 2).split()
    pair, inside = tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :], token < tokens
    if result is not None:
        tl.store(result + token * APART + pair, gated(first, second, CURVE), inside)
    if cosines is not None:
        angle, turns = token * APART + pair % APART, inside & (pair < TURNED)
        cos, sin = tl.load(cosines + angle, turns, 1.0), tl.load(sines + angle, turns, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    out += token * WIDTH + pair // APART * (2 * APART) + pair % APART
    tl.store(out, first, inside)
    tl.store(out + APART, second, inside)
