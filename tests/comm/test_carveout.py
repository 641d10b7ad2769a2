import pytest
import torch

import broadloom
from broadloom.errors import BroadloomError
from broadloom.ops.kernels.launch import multiprocessors
from broadloom.ops.weight import Weight


@pytest.mark.gpu
def test_products_are_right_on_fewer_multiprocessors_and_get_them_back():
    x, dy = torch.randint(-2, 3, (2, 2048, 1024), device="cuda").bfloat16()
    weight, before = Weight(x, x.new_empty(1024, 1024, dtype=torch.float32)), multiprocessors(x.device)
    library = torch.backends.cuda.preferred_blas_library()
    with broadloom.carveout(16):
        assert multiprocessors(x.device) == before - 16
        weight.add_product_now(dy, x)
        rounded = dy.T @ x
    assert (multiprocessors(x.device), torch.backends.cuda.preferred_blas_library()) == (before, library)
    assert torch.equal(weight.grad.double(), dy.double().T @ x.double())
    torch.testing.assert_close(rounded.float(), weight.grad, rtol=2**-7, atol=2)


@pytest.mark.parametrize("count", [-1, 0.5, pytest.param(10_000, marks=pytest.mark.gpu)])
def test_impossible_carveouts_are_refused(count):
    with pytest.raises(BroadloomError, match="multiprocessors"), broadloom.carveout(count):
        pass
