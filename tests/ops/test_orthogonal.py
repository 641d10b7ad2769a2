import pytest
import torch

from broadloom.ops import orthogonalise
from broadloom.ops.optim.orthogonal import gram


@pytest.mark.parametrize("shape", [(24, 56), (56, 24)])
def test_each_matrix_of_a_stack_gets_the_update_of_torch(shape):
    stack = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 1e-3, 0]).view(
        3, 1, 1
    )
    for gradient, ours in zip(stack, orthogonalise(stack.bfloat16()), strict=True):
        weight = torch.zeros(shape, requires_grad=True)
        weight.grad = gradient.clone()
        torch.optim.Muon([weight], lr=1, momentum=0, adjust_lr_fn="match_rms_adamw").step()
        assert (weight + 0.2 * 56**0.5 * ours.float()).norm() <= 0.02 * weight.norm()


def test_symmetric_products(bench, monkeypatch):
    if bench.way != "reference":
        monkeypatch.setattr("broadloom.ops.kernels.optim.orthogonal._LEAST_TILES", 1)
    x = bench.random(2, 136, 72) / 8
    square = gram(x, False)
    bench.check(square, x.double() @ x.double().mT)
    bench.check(gram(x.mT.contiguous(), True), x.double() @ x.double().mT)
    bench.check(gram(square, False, 2.0, -4.0), 2 * square.double() @ square.double() - 4 * square.double())
