import pytest
import torch

from broadloom.model.batch import Noise
from broadloom.model.layers.linear import Adapter, _Adapted
from broadloom.model.sources.initial import InitialWeights
from broadloom.ops.weight import Weight
from broadloom.plan.layout.buffers import Box
from broadloom.spec.parameters import Parameter

MATRIX = Parameter("a.weight", (700, 600), "matrix", "normal", 0.02)


def draw(parameter=MATRIX, seed=0, device="cpu"):
    return InitialWeights(seed, device).read(parameter, Box.whole(parameter)).cpu()


def test_a_box_is_that_part_of_the_whole():
    part = InitialWeights(0).read(MATRIX, Box(range(33, 90), range(7, 500)))
    torch.testing.assert_close(part, draw()[33:90, 7:500])


def test_weights_look_like_independent_normal_draws():
    values = draw() / 0.02
    levels = torch.tensor([0.001, 0.1, 0.5, 0.9, 0.999])
    torch.testing.assert_close(values.quantile(levels), torch.special.ndtri(levels), atol=0.04, rtol=0)
    # Any structure across rows or columns would push the largest singular value past this edge.
    assert torch.linalg.matrix_norm(values, 2) == pytest.approx(700**0.5 + 600**0.5, rel=0.02)


@pytest.mark.parametrize(
    "other", [{"seed": 1}, {"parameter": Parameter("b.weight", (700, 600), "matrix", "normal", 0.02)}]
)
def test_another_seed_or_name_is_uncorrelated(other):
    assert torch.corrcoef(torch.stack([draw().flatten(), draw(**other).flatten()]))[0, 1].abs() < 0.01


@pytest.mark.gpu
def test_a_gpu_draws_the_same_weights():
    torch.testing.assert_close(draw(device="cuda"), draw())


def test_adapter_dropout_matches_autograd_with_the_same_mask():
    torch.manual_seed(0)
    x, down, up = (torch.randn(shape, requires_grad=True) for shape in ((500, 40), (4, 40), (9, 4)))
    base, places = torch.randn(9, 40), torch.arange(500, dtype=torch.int32)
    handles = [Weight(tensor.detach(), torch.empty_like(tensor)) for tensor in (down, up)]
    adapter, noise = Adapter("layer", *handles, 2.0, 0.25, range(40), slice(0, 9)), Noise((0, 1), 0, places)
    kept = adapter.kept(noise)
    assert kept.float().mean() == pytest.approx(0.75, abs=0.01)
    assert not torch.equal(kept, adapter.kept(Noise((0, 2), 0, places)))

    actual = _Adapted.apply(x, Weight(base), None, [adapter], noise, True)
    expected = x @ base.T + 2.0 * (x * kept / 0.75) @ down.T @ up.T
    gradient = torch.randn_like(expected) / 100
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
    ours = [*torch.autograd.grad(actual, x, gradient), *(handle.grad for handle in handles)]
    torch.testing.assert_close(ours, list(torch.autograd.grad(expected, (x, down, up), gradient)))
