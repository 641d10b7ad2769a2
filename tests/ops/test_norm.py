import pytest
import torch
import torch.nn.functional as F

from broadloom.ops import Weight, add_norm


@pytest.mark.parametrize(
    ("tokens", "width", "layer_norm", "updated"),
    [(37, 576, False, True), (1, 33, False, False), (19, 100, True, True), (3, 4608, True, False), (0, 8, False, True)],
)
def test_add_norm_matches_torch(bench, tokens, width, layer_norm, updated):
    stream = (bench.random(tokens, width) + 0.5).requires_grad_()
    update = bench.random(tokens, width).requires_grad_() if updated else None
    weight, bias = bench.weight(width, mean=1, std=0.2), bench.weight(width) if layer_norm else None
    gradients = bench.random(tokens, width), bench.random(width, tokens).T
    summed, normed = add_norm(stream, update, weight, bias, 1e-2)
    torch.autograd.backward([summed, normed], gradients)

    assert torch.equal(summed, stream + update if updated else stream)
    exact_sum, exact_weight = bench.exact(summed), bench.exact(weight.data)
    if layer_norm:
        exact_bias = bench.exact(bias.data)
        expected = F.layer_norm(exact_sum, (width,), exact_weight, exact_bias, 1e-2)
    else:
        expected = F.rms_norm(exact_sum, (width,), exact_weight, 1e-2)
    torch.autograd.backward([exact_sum, expected], [gradient.double() for gradient in gradients])
    bench.check(normed, expected)
    bench.check(stream.grad, exact_sum.grad)
    bench.check(weight.grad, exact_weight.grad)
    if updated:
        bench.check(update.grad, exact_sum.grad)
    if layer_norm:
        bench.check(bias.grad, exact_bias.grad)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_last_norm_has_no_stream_gradient(bench, frozen):
    tokens = 20_011 if bench.device == "cuda" else 70  # several tiles for each program
    stream, gradient = bench.random(tokens, 2048).requires_grad_(), bench.random(tokens, 2048)
    weight = Weight(bench.random(2048)) if frozen else bench.weight(2048)
    add_norm(stream, None, weight, None, 1e-5)[1].backward(gradient)
    exact_stream, exact_weight = bench.exact(stream), bench.exact(weight.data)
    F.rms_norm(exact_stream, (2048,), exact_weight, 1e-5).backward(gradient.double())
    bench.check(stream.grad, exact_stream.grad)
    if not frozen:
        bench.check(weight.grad, exact_weight.grad)
