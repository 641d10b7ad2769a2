import pytest
import torch
import torch.nn.functional as F

from broadloom.ops import Weight, linear


@pytest.mark.parametrize("tokens", [0, 37])
def test_linear_overwrites_leftovers_then_accumulates(bench, tokens):
    weight, bias = bench.weight(24, 40), bench.weight(24)
    exact_weight, exact_bias = bench.exact(weight.data), bench.exact(bias.data)
    for _ in range(2):
        x, gradient = bench.random(tokens, 40).requires_grad_(), bench.random(tokens, 24)
        exact_x = bench.exact(x)
        got, expected = linear(x, weight, bias), F.linear(exact_x, exact_weight, exact_bias)
        got.backward(gradient)
        expected.backward(gradient.double())
        bench.check(got, expected)
        bench.check(x.grad, exact_x.grad)
    bench.check(weight.grad, exact_weight.grad)
    bench.check(bias.grad, exact_bias.grad)


def test_backward_reads_the_weight_that_the_slot_holds_then():
    x, weight = torch.randn(3, 4, requires_grad=True), Weight(torch.randn(5, 4))
    y = linear(x, weight)
    weight.data.fill_(2)
    y.sum().backward()
    assert torch.equal(x.grad, torch.full((3, 4), 10.0))


def test_a_deferred_product_waits_for_the_backlog():
    x, weight = torch.randn(3, 4, requires_grad=True), Weight(torch.randn(5, 4), torch.zeros(5, 4))
    weight.backlog.products = []
    linear(x, weight).sum().backward()
    assert not weight.grad.any()
    for product in weight.backlog.products:
        product()
    torch.testing.assert_close(weight.grad, x.sum(0).expand(5, 4))


def test_a_frozen_weight_keeps_no_input():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda packed: packed):
        linear(torch.randn(3, 4, requires_grad=True), Weight(torch.randn(5, 4)))
    assert saved == []
