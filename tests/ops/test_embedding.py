import pytest
import torch
import torch.nn.functional as F

from broadloom.ops import embed


@pytest.mark.parametrize(("first_id", "rows", "width"), [(0, 12, 576), (4, 5, 33)])
def test_a_slice_of_the_embedding_matches_torch(bench, first_id, rows, width):
    weight = bench.weight(rows, width)
    exact = bench.exact(weight.data)
    for count in (101, 1, 0):
        tokens, gradient = torch.randint(12, (count,), device=bench.device), bench.random(count, width)
        tokens[::2] = 6  # a long run of one token
        whole = F.pad(exact, (0, 0, first_id, 12 - first_id - rows))
        expected = F.embedding(tokens, whole, padding_idx=5)
        expected.backward(gradient.double())
        found = embed(tokens, weight, torch.empty(0, requires_grad=True), first_id, padding_token=5)
        found.backward(gradient)
        assert torch.equal(found.double(), expected)
    bench.check(weight.grad, exact.grad)
