"""Decides whether the kernels in `hopper/` may run under this release of Triton.

Gluon is experimental, and ptxas has miscompiled these loops before. So under a release that they have only been
compiled with, each form of them must first agree with the reference on a few documents.
"""

import logging
import threading
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
import triton

from broadloom.attention import blockwise
from broadloom.attention.mask import Mask
from broadloom.attention.patterns import LocalStride
from broadloom.ops.kernels.hopper import COMPILED_RELEASES, RUN_RELEASE

LENGTHS = (700, 1, 1291, 37)
TOLERANCE = 2**-6  # of each result's norm; rounding to bf16 leaves about 2**-8

_log = logging.getLogger(__name__)


class Trial(NamedTuple):
    """What decides the form of the kernels."""

    direction: Literal["forward", "backward"]
    block: int | None  # of a `LocalStride`
    dim: int
    group: int
    dtype: torch.dtype
    device: torch.device


_verdicts: dict[Trial, bool] = {}
_lock = threading.RLock()  # another thread must not see a trial's provisional verdict


@cache
def knows_gluon() -> bool:
    known = triton.__version__.startswith((RUN_RELEASE, *COMPILED_RELEASES))
    if not known:
        _log.warning(f"Attention takes its portable kernels: those for Hopper don't know Triton {triton.__version__}.")
    return known and not triton.knobs.runtime.interpret


def passes(trial: Trial, kernels: Callable[..., Any]) -> bool:
    """The first time, this waits for the device. While a CUDA graph is being recorded it can't, and says no."""
    if triton.__version__.startswith(RUN_RELEASE):
        return True
    with _lock:
        return _verdict(trial, kernels)


def _verdict(trial: Trial, kernels: Callable[..., Any]) -> bool:
    if trial not in _verdicts:
        if trial.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        _verdicts[trial] = True  # for the trial's own launch
        try:
            error = _error(trial, kernels)
            fault = None if error <= TOLERANCE else f"differ from the reference by {error:.1%}"
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except (triton.TritonError, RuntimeError) as failure:  # the compiler's passes raise the latter
            fault = f"fail with {failure!r:.200}"
        finally:
            del _verdicts[trial]
        _verdicts[trial] = fault is None
        if fault:
            _log.warning(
                f"Attention's {trial.direction} pass takes the portable kernels, because those for Hopper {fault} "
                f"under Triton {triton.__version__}. They have been run under {RUN_RELEASE}x."
            )
    return _verdicts[trial]


def _error(trial: Trial, kernels: Callable[..., Any]) -> float:
    """The largest relative error of any result, or NaN."""
    heads, generator = [2 * trial.group, 2, 2, 2 * trial.group], torch.Generator().manual_seed(0)
    values = torch.randn(1, sum(LENGTHS), sum(heads), trial.dim, generator=generator, dtype=torch.float32, device="cpu")
    q, k, v, grad_out = values.to(trial.device, trial.dtype).split(heads, dim=2)
    pattern = LocalStride(block=trial.block, local_blocks=3, stride=2, sink_blocks=1) if trial.block else None
    bounds = torch.tensor([0, *accumulate(LENGTHS)], device=trial.device)
    options = bounds, Mask(pattern, None, 0, 2), trial.dim**-0.5
    with torch.autocast(trial.device.type, enabled=False):
        out, lse = blockwise.forward(q, k, v, *options)
        if trial.direction == "forward":
            pairs = zip(kernels(q, k, v, *options), (out, lse), strict=True)
        else:
            grads = (each(grad_out, q, k, v, out, lse, *options) for each in (kernels, blockwise.backward))
            pairs = zip(*(joined.split(heads[:3], dim=2) for joined in grads), strict=True)
        errors = [(found.float() - expected).norm() / expected.float().norm() for found, expected in pairs]
    return torch.stack(errors).max().item()
