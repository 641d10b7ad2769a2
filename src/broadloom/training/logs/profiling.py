"""A profiler trace of one step, to open in Perfetto."""

import gzip
import logging
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

logger = logging.getLogger(__name__)

_TAIL_BYTES = 8192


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
    try:
        _write(profiler, path)
    except OSError as error:
        logger.error(f"The trace {path} couldn't be written: {error.strerror or error}. Training goes on.")
    else:
        logger.info(f"Wrote a trace to {path}.")


def _write(profiler: profile, path: Path) -> None:
    """The profiler only logs a failed write, and would then compress an empty file. So this checks its work."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        plain, packed = Path(folder, "trace.json"), Path(folder, path.name)
        profiler.export_chrome_trace(str(plain))
        with plain.open("rb") as source, gzip.open(packed, "wb") as target:
            source.seek(max(0, plain.stat().st_size - _TAIL_BYTES))
            if b'"traceName"' not in source.read():  # the last key
                raise OSError("the profiler's file is cut off, as on a full disk")
            source.seek(0)
            shutil.copyfileobj(source, target)
        packed.replace(path)
