import pytest
import torch.nn.functional as F

from broadloom.ops import Weight, gated_feed_forward
from tests.ops.test_activation import CURVES


@pytest.mark.parametrize(("hidden", "frozen", "curve"), [(24, True, "silu"), (576, False, "silu"), (576, True, "gelu")])
def test_the_feed_forward_part_matches_torch(bench, monkeypatch, hidden, frozen, curve):
    """The wide case takes the fused products, with a ragged last tile and a last group of tiles that is short."""
    tokens, width = (7, 40) if hidden == 24 else (11_403, 1536) if bench.device == "cuda" else (515, 512)
    if hidden > 24 and (bench.way == "interpreter" or bench.is_hopper_bf16):
        monkeypatch.setattr("broadloom.ops.kernels.feed_forward.swiglu_forward", None)
        if curve == "silu":
            monkeypatch.setattr("broadloom.ops.kernels.feed_forward.swiglu_backward", None)
    up, down = bench.weight(2 * width, hidden, std=hidden**-0.5), bench.weight(hidden, width)
    if frozen:
        down = Weight(down.data)
    x, gradient = bench.random(tokens, hidden).requires_grad_(), bench.random(tokens, hidden)
    y = gated_feed_forward(x, up, down, curve)
    y.backward(gradient)

    exact_x, exact_up, exact_down = map(bench.exact, (x, up.data, down.data))
    gate, linear = F.linear(exact_x, exact_up).chunk(2, -1)
    expected = F.linear(CURVES[curve](gate) * linear, exact_down)
    expected.backward(gradient.double())
    bench.check(y, expected)
    bench.check(x.grad, exact_x.grad)
    bench.check(up.grad, exact_up.grad)
    if not frozen:
        bench.check(down.grad, exact_down.grad)
