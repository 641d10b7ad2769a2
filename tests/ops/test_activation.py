import pytest
import torch
import torch.nn.functional as F

from broadloom.ops import swiglu

CURVES = {"silu": F.silu, "gelu": lambda x: F.gelu(x, approximate="tanh")}


@pytest.mark.parametrize(("tokens", "width"), [(37, 1536), (1, 7), (5, 2064), (0, 16)])
@pytest.mark.parametrize("curve", CURVES)
def test_swiglu_matches_torch(bench, tokens, width, curve):
    gate_up, gradient = (4 * bench.random(tokens, 2 * width)).requires_grad_(), bench.random(width, tokens).T
    got = swiglu(gate_up.clone(), curve)
    got.backward(gradient)
    exact = bench.exact(gate_up)
    expected = CURVES[curve](exact[:, :width]) * exact[:, width:]
    expected.backward(gradient.double())
    bench.check(got, expected)
    bench.check(gate_up.grad, exact.grad)


def test_a_second_backward_pass_is_refused(bench):
    total = swiglu(bench.random(4, 32).requires_grad_().clone()).sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.gpu
def test_swiglu_past_two_billion_elements():
    gate_up = torch.empty(2**17 + 3, 2**14, device="cuda", dtype=torch.bfloat16).normal_()
    gate, up = gate_up[-3:].float().chunk(2, -1)
    torch.testing.assert_close(swiglu(gate_up)[-3:], (F.silu(gate) * up).bfloat16())
