"""Keep some multiprocessors free for NCCL's kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from broadloom.errors import BroadloomError


@contextmanager
def carveout(multiprocessors: int) -> Iterator[None]:
    """Inside this context, matmuls leave so many of a GPU's multiprocessors to the collectives that run beside them.

    A large matmul shares its work out among all multiprocessors in advance. If NCCL holds a few, their shares run only
    when the others have ended, which can double its time.
    """
    if not isinstance(multiprocessors, int) or multiprocessors < 0:
        raise BroadloomError(f"A carveout is a number of multiprocessors, not {multiprocessors!r}.")
    if not multiprocessors or not torch.cuda.is_available():
        yield
        return
    if multiprocessors >= (present := torch.cuda.get_device_properties().multi_processor_count):
        raise BroadloomError(f"A carveout of {multiprocessors} leaves none of this GPU's {present} multiprocessors.")
    library, before = torch.backends.cuda.preferred_blas_library(), torch._C._get_sm_carveout_experimental()
    torch.backends.cuda.preferred_blas_library("cublaslt")  # torch tells only this library of a carveout
    torch._C._set_sm_carveout_experimental(multiprocessors)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(before)
        torch.backends.cuda.preferred_blas_library(library)
