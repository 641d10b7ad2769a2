import gc
import weakref
from contextlib import nullcontext

import pytest
import torch

from broadloom import ops

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("activation", "widening"), [(ops.swiglu, 2), (ops.gelu, 1)])
def test_cheap_activations_are_dropped_and_the_gradients_stay_the_same(bench, activation, widening):
    def run(context):
        torch.manual_seed(0)
        norm, up, down = bench.weight(32), bench.weight(widening * 48, 32), bench.weight(32, 48)
        x = bench.random(5, 32).requires_grad_()
        with context:
            normed = ops.add_norm(x, bench.random(5, 32), norm, None, 1e-5)[1]
            activated = activation(ops.linear(normed, up))
            y = ops.linear(activated, down)
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (normed, activated)]
        del normed, activated
        gc.collect()
        kept = [storage() is not None for storage in storages]
        y.sum().backward()
        return kept, [x.grad, norm.grad, up.grad, down.grad]

    (kept, expected), (still_kept, got) = run(nullcontext()), run(ops.recomputing_activations())
    assert (kept, still_kept) == ([True, True], [False, False])
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
