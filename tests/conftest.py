import gc
import os

import pytest

# Torch reads this at its first allocation. With small pages, faults take much of the time of a real model's test.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# Python's default suits small programs. With torch and transformers loaded, a full collection takes half a second.
gc.set_threshold(50_000)

import torch  # noqa: E402

# Triton reads this when it is imported. Without a GPU, kernels are checked in its interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    """Whatever outlives a file of tests is a library, which no collection need look at again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _private_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BROADLOOM_CACHE", str(tmp_path_factory.mktemp("token-cache")))
        yield
