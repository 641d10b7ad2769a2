"""What all kernels share: how a program finds its work, loads and stores rows, and reads the pattern."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import triton
import triton.language as tl

FAR = tl.constexpr(1 << 27)  # more tokens than any document has, while a few multiples still fit in 32 bits
LOG2_E = tl.constexpr(1.4426950408889634)


@dataclass(frozen=True)
class Shape:
    """What a kernel is compiled for."""

    kind: Literal["dense", "stripes", "table"]
    block: int  # the pattern's
    dim: int
    width: int  # dim, padded to a power of two
    group: int  # query heads for each KV head
    stack: int  # query heads in one tile of queries
    rows: int  # of the tile that a program owns
    step: int  # rows of the other side that each turn of its loop reads
    descriptors: bool  # the loop reads through the tensor memory accelerator
    variant: int
    resident: bool  # the tile's own operands stay in registers, not in shared memory


class View(NamedTuple):
    """A [batch, tokens, heads, dim] tensor whose last axis is contiguous."""

    pointer: tl.tensor
    batch_stride: int
    token_stride: int
    head_stride: int


class Statistics(NamedTuple):
    """What the keys' kernels need of each query, as fp32 [heads, 2, columns], zero between the documents.

    A head's first row holds the log-sum-exp in base 2, and its second `sum(out * grad_out)`.
    """

    pointer: tl.tensor
    columns: int


class Work(NamedTuple):
    """A program's tile: a row of a work list, and a head."""

    batch: tl.tensor
    start: tl.tensor  # the document's first token
    length: tl.tensor  # the document's, or 0 where the list is padded
    aligned_start: tl.tensor  # the document's first column in the statistics, a multiple of 16
    first: tl.tensor  # the tile's first position in the document
    head: tl.tensor


class Stripes(NamedTuple):
    """One head's `LocalStride`, in blocks. Its remote blocks, the sinks and then the stripe, are numbered by slot."""

    local_blocks: tl.tensor
    sinks: tl.tensor
    first_stripe: tl.tensor  # the first after the sinks
    stride: tl.tensor


@triton.jit
def work_row(work: tl.tensor, together: int, COLUMNS: tl.constexpr) -> tuple[Work, tl.tensor]:
    """The program's work, and a pointer to its row's further columns.

    The grid's first axis walks the list, heaviest tile first, for `together` heads at once. The second moves on to
    the next heads, so that the programs in flight read few heads and find them in the L2 cache.
    """
    row = work + tl.program_id(0) // together * COLUMNS
    head = tl.program_id(1) * together + tl.program_id(0) % together
    return Work(tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4), head), row + 5


@triton.jit
def row_pointers(view: View, batch: tl.tensor, tokens: tl.tensor, heads: tl.tensor, S: tl.constexpr) -> tl.tensor:
    rows = batch.to(tl.int64) * view.batch_stride + tokens.to(tl.int64) * view.token_stride
    rows += heads.to(tl.int64) * view.head_stride
    return view.pointer + rows[:, None] + tl.arange(0, S.width)[None, :]


@triton.jit
def row_mask(valid: tl.tensor, S: tl.constexpr) -> tl.tensor:
    mask = valid[:, None]
    if S.width != S.dim:
        mask &= tl.arange(0, S.width)[None, :] < S.dim
    return mask


@triton.jit
def load_rows(
    view: View, batch: tl.tensor, tokens: tl.tensor, heads: tl.tensor, valid: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    return tl.load(row_pointers(view, batch, tokens, heads, S), mask=row_mask(valid, S), other=0.0)


@triton.jit
def store_rows(
    view: View,
    batch: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    valid: tl.tensor,
    rows: tl.tensor,
    S: tl.constexpr,
) -> None:
    pointers = row_pointers(view, batch, tokens, heads, S)
    tl.store(pointers, rows.to(view.pointer.dtype.element_ty), mask=row_mask(valid, S))


@triton.jit
def as_operand(rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Triton multiplies a loaded tile from shared memory and a computed one from registers, so this computes a copy."""
    if S.resident:
        rows = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [rows], rows.dtype, is_pure=True, pack=2)
    return rows


@triton.jit
def load_step(source: View, work: Work, position: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The loop's next [step, width] rows. A descriptor reads on past the document's end, and the mask hides that."""
    if S.descriptors:
        rows = source.load([work.batch, head, work.start + position, 0]).reshape(S.step, S.width)
    else:
        positions = position + tl.arange(0, S.step)
        rows = load_rows(source, work.batch, work.start + positions, head, positions < work.length, S)
    return rows


@triton.jit
def hide_outside(scores: tl.tensor, start: tl.tensor, stop: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Keeps each row's columns from `start` up to `stop`. Unsigned, one comparison tests both ends."""
    past_start = (tl.arange(0, S.step)[None, :] - start[:, None]).to(tl.uint32)
    return tl.where(past_start < tl.maximum(stop - start, 0).to(tl.uint32)[:, None], scores, -float("inf"))


@triton.jit
def head_stripes(pattern: tl.tensor, kv_head: tl.tensor) -> Stripes:
    row = pattern + 4 * kv_head
    return Stripes(tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3))


@triton.jit
def slots_before(stripes: Stripes, block: tl.tensor) -> tl.tensor:
    return tl.minimum(block, stripes.sinks) + tl.cdiv(tl.maximum(block - stripes.first_stripe, 0), stripes.stride)


@triton.jit
def remote_position(stripes: Stripes, index: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Where the token with this index among the head's remote tokens lies in its document."""
    slot = index // S.block
    block = tl.where(slot < stripes.sinks, slot, stripes.first_stripe + (slot - stripes.sinks) * stripes.stride)
    return block * S.block + index % S.block


@triton.jit
def table_span(table: tl.tensor, kv_head: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where this block's rising list of partner blocks starts and stops in a `BlockPattern`'s table."""
    bounds = table + tl.load(table + kv_head) + block
    return tl.load(bounds), tl.load(bounds + 1)


@triton.jit
def listed_position(entries: tl.tensor, step: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.load(entries + step // (S.block // S.step)) * S.block + step % (S.block // S.step) * S.step
