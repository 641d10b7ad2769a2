"""Decides whether kernels in Gluon may run under this release of Triton, attention's as well as those here.

Gluon is experimental, and ptxas can miscompile loops like these. So under a release that they have only been
compiled with, each form of them must first agree with a plainer way on random values.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import cache

import torch
import triton
from torch import Tensor

from broadloom.ops.kernels.hopper import COMPILED_RELEASES, RUN_RELEASE

Results = Iterable[tuple[Tensor, Tensor]]
"""Each thing that the kernels made, and what it should be."""

_log = logging.getLogger(__name__)
_verdicts: dict[Hashable, bool] = {}
_lock = threading.RLock()  # another thread must not see a trial's provisional verdict


@cache
def knows_gluon() -> bool:
    """Ask before importing such a kernel."""
    known = triton.__version__.startswith((RUN_RELEASE, *COMPILED_RELEASES))
    if not known:
        _log.warning(f"The fastest kernels for Hopper are off: they don't know Triton {triton.__version__}.")
    return known and not triton.knobs.runtime.interpret


def passes(form: Hashable, trial: Callable[[], Results], tolerance: float, otherwise: str) -> bool:
    """Whether each result is within that share of its norm. If not, a warning says what happens `otherwise`.

    A form's first call waits for the device. While a CUDA graph is being recorded it can't, and says no.
    """
    if triton.__version__.startswith(RUN_RELEASE):
        return True
    with _lock:
        if form not in _verdicts:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return False
            _verdicts[form] = True  # for the trial's own launch
            try:
                fault = _fault(trial, tolerance)
            finally:
                del _verdicts[form]
            _verdicts[form] = fault is None
            if fault:
                _log.warning(
                    f"{otherwise}, because the kernels for Hopper {fault} under Triton {triton.__version__}. "
                    f"They have been run under {RUN_RELEASE}x."
                )
        return _verdicts[form]


def _fault(trial: Callable[[], Results], tolerance: float) -> str | None:
    try:
        errors = [(found.float() - expected).norm() / expected.float().norm() for found, expected in trial()]
        error = torch.stack(errors).max().item()
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (triton.TritonError, RuntimeError) as failure:  # the compiler's passes raise the latter
        return f"fail with {failure!r:.200}"
    return None if error <= tolerance else f"differ from the reference by {error:.1%}"
