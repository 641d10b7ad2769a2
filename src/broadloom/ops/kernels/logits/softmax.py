"""Kernels of `ops.logits.softmax`. A program takes one token's logits, a block at a time."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.launch import is_hopper_bf16, next_power_of_2, warps_for

BLOCK = 8192
# Stages fill shared memory, so fewer rows are in flight and more of each stays in L2. The fastest on an H100.
STAGES, LONG_ROW_STAGES, LONG_ROW = 6, 9, 2**16
LOG2_E = tl.constexpr(math.log2(math.e))


def softmax_statistics(logits: Tensor, size: int, columns: Tensor, temperature: float) -> Tensor:
    statistics = logits.new_empty((2, len(logits)), dtype=torch.float32)
    _softmax_statistics[(len(logits),)](logits, size, columns, 1 / temperature, statistics, **_shape(logits))
    return statistics


def cross_entropy_in_place(
    logits: Tensor, size: int, columns: Tensor, scale: Tensor, z_loss: float, statistics: Tensor | None
) -> Tensor:
    known = statistics is not None
    if statistics is None:
        statistics = logits.new_empty((2, len(logits)), dtype=torch.float32)
    stages = LONG_ROW_STAGES if logits.shape[1] > LONG_ROW else STAGES
    stages = stages if is_hopper_bf16(logits.device, logits.dtype) else 1
    _cross_entropy[(len(logits),)](
        logits, size, columns, scale, float(z_loss), statistics, known, stages, **_shape(logits)
    )
    return statistics


def distillation_in_place(
    logits: Tensor,
    teacher_logits: Tensor,
    size: int,
    columns: Tensor,
    scale: Tensor,
    log_sums: Tensor,
    temperature: float,
    label_weight: float,
) -> Tensor:
    divergence = logits.new_empty(len(logits), dtype=torch.float32)
    _distillation[(len(logits),)](
        logits, teacher_logits, teacher_logits.stride(0), size, columns, scale, log_sums, divergence,
        float(temperature), float(label_weight), **_shape(logits, BLOCK // 2),
    )  # fmt: skip
    return divergence


def policy_gradient_in_place(
    logits: Tensor, size: int, columns: Tensor, scale: Tensor, log_sum: Tensor, temperature: float
) -> Tensor:
    entropy = logits.new_empty(len(logits), dtype=torch.float32)
    _policy_gradient[(len(logits),)](logits, size, columns, scale, log_sum, entropy, 1 / temperature, **_shape(logits))
    return entropy


def _shape(logits: Tensor, largest_block: int | None = None) -> dict[str, int]:
    padded = logits.shape[1]
    block = min(max(next_power_of_2(padded), 512), largest_block or BLOCK)
    return {"PADDED": padded, "BLOCK": block, "num_warps": warps_for(block)}


@triton.jit
def _label_logit(row, size, label):
    return tl.load(row + label, (label >= 0) & (label < size), 0.0).to(tl.float32)


@triton.jit
def _take_in(logits, factor, largest, total):
    larger = tl.maximum(largest, tl.max(logits, 1) * factor)
    return larger, total * tl.exp2(largest - larger) + tl.sum(tl.exp2(logits * factor - larger[:, None]), 1)


@triton.jit
def _measure(row, size, picked, coolness, statistics, PADDED: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr):
    """Store a row's statistics, and return the first. Each thread keeps its own maximum, so none waits for another."""
    column = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    largest, total = tl.full((BLOCK // 8,), -1e30, tl.float32), tl.zeros((BLOCK // 8,), tl.float32)
    for block in tl.range(size // BLOCK, num_stages=STAGES):
        logits = tl.load(row + block * BLOCK + column).to(tl.float32)
        largest, total = _take_in(logits, coolness * LOG2_E, largest, total)
    # Masking the load by `size`, which may be odd, would break it into single elements.
    column += size // BLOCK * BLOCK
    logits = tl.where(column < size, tl.load(row + column, column < PADDED).to(tl.float32), -float("inf"))
    largest, total = _take_in(logits, coolness * LOG2_E, largest, total)
    overall = tl.max(largest)
    log_sum = (overall + tl.log2(tl.sum(total * tl.exp2(largest - overall)))) / LOG2_E
    tl.store(statistics + tl.program_id(0), log_sum)
    tl.store(statistics + tl.num_programs(0) + tl.program_id(0), picked)
    return log_sum


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["columns"])
def _softmax_statistics(logits, size, columns, coolness, statistics, PADDED: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * PADDED
    _measure(row, size, _label_logit(row, size, tl.load(columns + token)), coolness, statistics, PADDED, BLOCK, 1)


@triton.jit
def _scaled_softmax(logits, log_sum, scale):
    return tl.exp2(logits.to(tl.float32) * LOG2_E - log_sum * LOG2_E) * scale


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["columns", "scales"])
def _cross_entropy(
    logits, size, columns, scales, z_loss, statistics,
    KNOWN: tl.constexpr, STAGES: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Arithmetic takes as long as memory here, so the main loops have no masks, and the label is put right after."""
    token = tl.program_id(0).to(tl.int64)
    row, label, scale = logits + token * PADDED, tl.load(columns + token), tl.load(scales + token)
    picked = _label_logit(row, size, label)
    log_sum = (
        tl.load(statistics + token) if KNOWN else _measure(row, size, picked, 1.0, statistics, PADDED, BLOCK, STAGES)
    )
    softmax_scale, blocks = scale * (1 + 2 * z_loss * log_sum), size // BLOCK
    tl.debug_barrier()  # the label's logit has been read
    for block in range(blocks, tl.cdiv(PADDED, BLOCK)):
        column = block * BLOCK + tl.arange(0, BLOCK)
        gradient = _scaled_softmax(tl.load(row + column, column < PADDED, 0.0), log_sum, softmax_scale)
        tl.store(row + column, tl.where(column < size, gradient, 0.0), column < PADDED)
    # Backwards, since the end of the row is the likeliest part to be in the L2 cache still.
    for block in tl.range(blocks, num_stages=STAGES):
        places = row + (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        gradient = _scaled_softmax(tl.load(places, eviction_policy="evict_first"), log_sum, softmax_scale)
        tl.store(places, gradient, eviction_policy="evict_first")
    tl.debug_barrier()
    tl.store(row + label, _scaled_softmax(picked, log_sum, softmax_scale) - scale, (label >= 0) & (label < size))


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["columns", "scales"])
def _distillation(
    logits, teacher_logits, teacher_padded, size, columns, scales, log_sums, divergence, temperature, label_weight,
    PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    row, teacher_row = logits + token * PADDED, teacher_logits + token * teacher_padded
    label, scale = tl.load(columns + token).to(tl.int32), tl.load(scales + token)
    plain = tl.load(log_sums + token)
    soft, teacher_soft = tl.load(log_sums + tokens + token), tl.load(log_sums + 2 * tokens + token)
    coolness, total = 1 / temperature, tl.zeros((BLOCK,), tl.float32)
    for start in range(0, PADDED, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(row + column, column < PADDED, 0.0).to(tl.float32)
        student = values * coolness - soft
        teacher = tl.load(teacher_row + column, column < teacher_padded, 0.0).to(tl.float32) * coolness - teacher_soft
        wanted = tl.exp(teacher)
        total += tl.where(column < size, wanted * (teacher - student), 0.0)
        gradient = (1 - label_weight) * temperature * (tl.exp(student) - wanted)
        gradient += label_weight * (tl.exp(values - plain) - tl.where(column == label, 1.0, 0.0))
        tl.store(row + column, tl.where(column < size, gradient * scale, 0.0), column < PADDED)
    tl.store(divergence + token, tl.sum(total))


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["columns", "scales", "log_sums"])
def _policy_gradient(
    logits, size, columns, scales, log_sums, entropy, coolness, PADDED: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    row, label = logits + token * PADDED, tl.load(columns + token).to(tl.int32)
    scale, log_sum, total = tl.load(scales + token), tl.load(log_sums + token), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, PADDED, BLOCK):
        column = start + tl.arange(0, BLOCK)
        logprobs = tl.load(row + column, column < PADDED, 0.0).to(tl.float32) * coolness - log_sum
        probabilities = tl.exp(logprobs)
        total -= tl.where(column < size, probabilities * logprobs, 0.0)
        gradient = (probabilities - tl.where(column == label, 1.0, 0.0)) * scale
        tl.store(row + column, tl.where(column < size, gradient, 0.0), column < PADDED)
    tl.store(entropy + token, tl.sum(total))
