"""A profiler trace of one step, to open in Perfetto."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

logger = logging.getLogger(__name__)


@contextmanager
def trace(path: Path, device: torch.device) -> Iterator[None]:
    activities = [ProfilerActivity.CPU]
    if device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
        torch.cuda.synchronize(device)  # keeps the step before out of the trace
    # There is only one cycle. The remedy that this warning offers builds an object for each event, which is slow.
    warnings.filterwarnings("ignore", ".*Profiler clears events at the end of each cycle")
    with profile(activities=activities, record_shapes=True) as profiler:
        yield
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))
    logger.info(f"Wrote a trace to {path}.")
