import pytest
import torch
import torch.nn.functional as F

from broadloom import ops
from broadloom.ops import dispatch


def routing(bench, tokens, experts):
    """Expert 0 fills more than a tile, expert 1 is idle, and some choices are of no expert or of another rank's."""
    preference = torch.rand(tokens, experts + 1) + torch.tensor([0.6, -2.0] + [0.0] * (experts - 1))
    chosen = preference.topk(2).indices.int()
    chosen[::11] = -1
    return chosen.to(bench.device), bench.random(tokens, 2, dtype=torch.float32).requires_grad_()


def mixed(x, weights, chosen, experts, expert):
    return sum((weights * (chosen == e)).sum(1, keepdim=True) * expert(x, e) for e in range(experts))


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "width"), [(72, 264), (128, 256)], ids=["ragged", "whole tiles"])
def test_experts_match_torch_and_add_to_their_gradients(bench, hidden, width):
    tokens, experts, hidden = (20_011, 9, hidden + 512) if bench.device == "cuda" else (190, 3, hidden)
    up, down = bench.weight(experts, 2 * width, hidden, std=hidden**-0.5), bench.weight(experts, hidden, width)
    x, gradient = bench.random(tokens, hidden).requires_grad_(), bench.random(tokens, hidden)
    chosen, weights = routing(bench, tokens, experts)
    groups = ops.group_by_expert(chosen, experts)
    assert groups.counts[0] > 128 and groups.counts[1] == 0
    y = ops.gated_experts(x, weights, groups, up, down)
    y.backward(gradient)

    exact = exact_x, exact_weights, exact_up, exact_down = list(map(bench.exact, (x, weights, up.data, down.data)))

    def expert(x, e):
        gate, linear = F.linear(x, exact_up[e]).chunk(2, -1)
        return F.linear(F.silu(gate) * linear, exact_down[e])

    expected = mixed(exact_x, exact_weights, chosen, experts, expert)
    expected.backward(gradient.double())
    bench.check(y, expected)
    for ours, theirs in zip((x, weights, up, down), exact, strict=True):
        bench.check(ours.grad, theirs.grad)
    if width == 256:
        once = up.grad.clone()
        ops.gated_experts(x, weights, groups, up, down).backward(gradient)
        assert torch.equal(up.grad, 2 * once)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_plain_parts_match_torch(bench, transposed):
    weight = bench.weight(3, *((40, 24) if transposed else (24, 40)))
    x, gradient = bench.random(190, 40).requires_grad_(), bench.random(190, 24)
    chosen, _ = routing(bench, 190, 3)
    groups = ops.group_by_expert(chosen, 3)
    rows = ops.grouped_linear(ops.spread(x, groups.tokens, groups.places), weight, groups, transposed)
    y = ops.combine(rows * (groups.choices[:, None] >= 0), groups.tokens, groups.places)
    y.backward(gradient)

    exact_x, matrices = map(bench.exact, (x, weight.data))
    expected = mixed(exact_x, 1, chosen, 3, lambda x, e: x @ (matrices[e] if transposed else matrices[e].T))
    expected.backward(gradient.double())
    for ours, theirs in ((y, expected), (x.grad, exact_x.grad), (weight.grad, matrices.grad)):
        bench.check(ours, theirs)


def test_a_token_has_one_row_for_each_rank_of_its_experts(bench):
    tokens, ranks, experts = (2500, 3, 4) if bench.device == "cuda" else (21, 3, 4)
    chosen = torch.randint(-1, ranks * experts + 2, (tokens, 3), dtype=torch.int32).to(bench.device)
    x, weights = bench.random(tokens, 24).requires_grad_(), bench.random(tokens, 3, dtype=torch.float32)
    to = ops.group_by_rank(chosen, experts, counts := chosen.new_empty(ranks, 2))
    rows, notes = ops.pack(x, chosen, weights.requires_grad_(), to)
    hits = torch.stack([(chosen // experts == rank).sum(1) for rank in range(ranks)])
    rank, token = hits.nonzero().T
    assert counts.tolist() == [[own.count_nonzero(), own.sum()] for own in hits]
    assert torch.equal(rows[: len(token)], x[token])
    assert torch.equal(notes[: len(token)], torch.cat([chosen[token] - experts * rank[:, None], weights[token]], 1))
    copies, y = hits.count_nonzero(0)[:, None], ops.unpack(rows, to)
    torch.autograd.backward([y, notes], [gradient := bench.random(tokens, 24), torch.ones_like(notes)])
    for ours, theirs in ((y, x), (x.grad, gradient), (weights.grad, torch.ones_like(weights))):
        bench.check(ours, copies * theirs.double())


def test_the_sort_is_stable_over_many_choices(bench, monkeypatch):
    chosen = torch.randint(-1, 6, (3000, 3), dtype=torch.int32)
    groups = ops.group_by_expert(chosen.to(bench.device), 5)
    keys, order = chosen.flatten().sort(stable=True)
    assert groups.choices[groups.choices >= 0].tolist() == order[(keys >= 0) & (keys < 5)].tolist()
    monkeypatch.setattr(dispatch, "uses_kernels", lambda device: False)
    assert all(torch.equal(a.cpu(), b) for a, b in zip(groups, ops.group_by_expert(chosen, 5), strict=True))
