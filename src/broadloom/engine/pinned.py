"""Host memory that the device can copy to and from while the host works on."""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from broadloom.errors import BroadloomError


def pinned_zeros(size: int, owner: object) -> Tensor:
    """Registering ordinary memory is ten times as fast as `pin_memory`, which also rounds up to a power of two."""
    tensor, runtime = _zeros_in_huge_pages(size), torch.cuda.cudart()
    if size:
        if int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
            raise BroadloomError(
                f"Could not pin {tensor.nbytes / 2**30:.1f} GiB of host memory, for checkpoints or offloading. "
                "Raise the limit on locked memory (ulimit -l)."
            )
        weakref.finalize(owner, lambda: runtime.cudaHostUnregister(tensor.data_ptr())).atexit = False
    return tensor


def _zeros_in_huge_pages(size: int) -> Tensor:
    """Where Linux grants them, there are 512 times fewer pages to fault in, to pin and for the device to look up."""
    if not size or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(size)
    memory = mmap.mmap(-1, 4 * size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel may be built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32).zero_()


def host_memory_per_rank() -> int:
    """This rank's share of the bytes that the machine, the container or the batch job allows."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_limits(Path("/"))]
    return min(limits) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Of this process's control group and all above it. Slurm limits the job's, which lies between it and the top."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, own = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")  # versions 1 and 2
        for group in (Path(own), *Path(own).parents):
            with suppress(OSError, ValueError):  # it is outside a container's view, or its limit is "max"
                yield int((root / "sys/fs/cgroup" / top / group.relative_to("/") / name).read_text())
