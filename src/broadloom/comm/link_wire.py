"""A CUDA stream that can be held up for an exact time, at almost no cost to the work beside it."""

import ctypes

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

# The driver's callback thread wakes 150 to 300 µs late on an H100 machine, so it is woken this much earlier.
_MARGIN = 450e-6


@triton.jit(do_not_specialize=["nanoseconds", "restart"])
def _spin(start, nanoseconds: tl.int64, restart):
    now = globaltimer()
    began = tl.where(restart != 0, now, tl.load(start))
    tl.store(start, began)
    while now < began + nanoseconds:
        now = globaltimer()


class Wire:
    """A spinning kernel takes a multiprocessor from the matrix products, and a sleeping thread is inexact.

    So the driver's callback thread sleeps through most of a wait, in C, and one warp spins through the rest.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream(priority=-1)
        self._handle = self._stream.cuda_stream
        self._queued, self._began = torch.cuda.Event(), torch.cuda.Event()
        self._start = torch.empty(1, dtype=torch.int64, device="cuda")
        self._spin = _spin.warmup(self._start, 0, 1, grid=(1,), num_warps=1)[1, 1, 1]
        self._usleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p)
        self._call_on_host = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
        self._call_on_host.argtypes = [ctypes.c_void_p] * 3

    def hold(self, seconds: float, behind: torch.cuda.Stream, writer: torch.cuda.Stream | None) -> torch.cuda.Event:
        """The event comes `seconds` after both the work on `behind` and the earlier waits have ended.

        The `writer` is held until the clock has been read, or its kernel would fill the device and delay that.
        """
        self._stream.wait_event(behind.record_event(self._queued))
        start, sleeps = self._start.data_ptr(), seconds > _MARGIN
        if sleeps:
            self._spin(start, 0, 1, stream=self._handle)
            if writer is not None:
                writer.wait_event(self._stream.record_event(self._began))
            if status := self._call_on_host(self._handle, self._usleep, round((seconds - _MARGIN) * 1e6)):
                raise RuntimeError(f"cuLaunchHostFunc failed with CUDA error {status}")
        if seconds:
            self._spin(start, round(seconds * 1e9), int(not sleeps), stream=self._handle)
        return self._stream.record_event()
