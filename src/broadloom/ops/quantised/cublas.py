"""Adds an FP8 product to a gradient in place. cuBLASLt can, but torch offers no way to ask it to.

This calls the copy of the library that torch has loaded. The numbers are from `cublasLt.h` and `library_types.h`.
"""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

WORKSPACE_BYTES = 32 * 2**20  # NVIDIA's advice for Hopper

_TYPES = {torch.float32: 0, torch.bfloat16: 14, torch.float8_e4m3fn: 28, torch.float8_e5m2: 29}
_COMPUTE_32F, _TRANSPOSE_A, _A_SCALE, _B_SCALE, _MAX_WORKSPACE = 68, 3, 17, 18, 1


class _Plan(NamedTuple):
    operation: c_void_p
    layouts: tuple[c_void_p, ...]
    heuristic: Any  # begins with the chosen algorithm


def add_float8_product(
    total: Tensor, left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor, overwrite: bool
) -> None:
    """`total += (left * left_scale) @ (right * right_scale).T` on the current stream. All three are contiguous."""
    # cuBLAS reads matrices by columns, so to it this is `total.T = right @ left.T`.
    plan = _plan(total.device, *((tuple(x.shape), x.dtype) for x in (right, left, total)))
    _set(plan.operation, _A_SCALE, _address(right_scale))
    _set(plan.operation, _B_SCALE, _address(left_scale))
    workspace = total.new_empty(WORKSPACE_BYTES, dtype=torch.uint8)
    a, b, c = plan.layouts
    _call(
        "Matmul", _handle(total.device), plan.operation,
        byref(c_float(1)), _address(right), a, _address(left), b,
        byref(c_float(0 if overwrite else 1)), _address(total), c, _address(total), c,
        plan.heuristic, _address(workspace), c_size_t(WORKSPACE_BYTES),
        c_void_p(torch.cuda.current_stream(total.device).cuda_stream),
    )  # fmt: skip


@functools.cache
def _plan(device: torch.device, *matrices: tuple[tuple[int, int], torch.dtype]) -> _Plan:
    operation = _create("MatmulDescCreate", _COMPUTE_32F, _TYPES[torch.float32])
    _set(operation, _TRANSPOSE_A, c_int(1))
    scale = torch.empty((), device=device)  # the choice of algorithm depends on there being scales
    _set(operation, _A_SCALE, _address(scale))
    _set(operation, _B_SCALE, _address(scale))
    a, b, c = (
        _create("MatrixLayoutCreate", _TYPES[dtype], c_uint64(columns), c_uint64(rows), c_int64(columns))
        for (rows, columns), dtype in matrices
    )
    preference, heuristic, found = _create("MatmulPreferenceCreate"), (c_uint64 * 12)(), c_int()
    _call("MatmulPreferenceSetAttribute", preference, _MAX_WORKSPACE, byref(c_uint64(WORKSPACE_BYTES)), c_size_t(8))
    _call("MatmulAlgoGetHeuristic", _handle(device), operation, a, b, c, c, preference, 1, heuristic, byref(found))
    _call("MatmulPreferenceDestroy", preference)
    if not found.value:
        raise RuntimeError(f"cuBLASLt has no algorithm for the FP8 product of {matrices}.")
    return _Plan(operation, (a, b, c), heuristic)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")


@functools.cache
def _handle(device: torch.device) -> c_void_p:
    with torch.cuda.device(device):
        return _create("Create")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cublasLt{function}")(*arguments):
        raise RuntimeError(f"cublasLt{function} failed with status {status}.")


def _create(function: str, *arguments: object) -> c_void_p:
    made = c_void_p()
    _call(function, byref(made), *arguments)
    return made


def _set(operation: c_void_p, attribute: int, value: c_int | c_void_p) -> None:
    _call("MatmulDescSetAttribute", operation, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())
