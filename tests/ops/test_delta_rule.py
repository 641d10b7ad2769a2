import pytest
import torch
import torch.nn.functional as F

from broadloom.ops import convolve, delta_rule, gated_norm
from broadloom.ops.recurrent.delta_rule import delta_step, states_after


def positions_of(lengths, device, start=0):
    positions = torch.cat([torch.arange(length) for length in lengths])
    positions[: lengths[0]] += start
    return positions.to(device)


def recurrence(q, k, v, decay, strength, positions, state):
    """The definition, a token at a time. Returns the outputs, and the state after each token."""
    outputs, states = [], []
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    for query, key, value, g, b, position in zip(q, k, v, decay, strength, positions.tolist(), strict=True):
        state = state * g.exp()[:, None, None] * (position > 0)
        correction = b[:, None] * (value - (key[:, :, None] * state).sum(1))
        state = state + key[:, :, None] * correction[:, None]
        outputs.append((query[:, :, None] * state).sum(1))
        states.append(state)
    return torch.stack(outputs), states


def rule_inputs(bench, tokens, key_heads, heads, rate):
    key_dim, value_dim = (128, 128) if bench.device == "cuda" else (16, 32)
    q, k = (F.normalize(bench.random(tokens, key_heads, key_dim) + 0.3, dim=2) for _ in range(2))
    step, strength = (bench.random(tokens, heads, dtype=torch.float32) for _ in range(2))
    return q, k, bench.random(tokens, heads, value_dim), -rate * F.softplus(2 * step), (2 * strength).sigmoid()


@pytest.mark.parametrize(
    ("lengths", "key_heads", "rate"),
    [((150, 1, 3, 38, 67), 1, 0.02), ((1,), 2, 1.0), ((63, 70), 2, 16.0)],
    ids=["documents", "one token", "strong decay"],
)
def test_chunks_match_the_recurrence(bench, lengths, key_heads, rate):
    positions = positions_of(lengths, bench.device)
    inputs = [x.requires_grad_() for x in rule_inputs(bench, len(positions), key_heads, 2, rate)]
    output, gradient = delta_rule(*inputs, positions)[0], bench.random(*inputs[2].shape)
    output.backward(gradient)

    exact = [bench.exact(x) for x in inputs]
    expected, _ = recurrence(*exact, positions, exact[0].new_zeros(2, exact[1].shape[2], exact[2].shape[2]))
    expected.backward(gradient.double())
    bench.check(output, expected, roundings=2)
    for ours, theirs in zip(inputs, exact, strict=True):
        bench.check(ours.grad, theirs.grad, roundings=2)


def test_a_document_goes_on_from_a_state_and_leaves_one(bench):
    positions, lasts = (
        positions_of((70, 58, 2), bench.device, start=9),
        torch.tensor([69, 127, 128], device=bench.device),
    )
    inputs = rule_inputs(bench, len(positions), 1, 2, 0.02)
    first = bench.random(2, inputs[1].shape[2], inputs[2].shape[2], dtype=torch.float32)
    expected, states = recurrence(*(x.double() for x in inputs), positions, first.double())
    output, entering = delta_rule(*inputs, positions, first)
    left = states_after(lasts, entering, *inputs[1:], positions)
    bench.check(output, expected, roundings=2)
    bench.check(left, torch.stack([states[last] for last in lasts]), roundings=2)
    bench.check(delta_step(*(x[-1:] for x in inputs), left, lasts.new_tensor([2])), expected[-1:], roundings=2)
    bench.check(left[2], states[-1], roundings=2)


@pytest.mark.parametrize(("dim", "length"), [(128, 0.25), (24, None)])
def test_the_convolution_is_torchs_on_each_document(bench, dim, length):
    lengths, heads = (41, 1, 2, 30), 2
    x = bench.random(sum(lengths), 2 * heads, dim)[:, 1:3].requires_grad_()
    filters, gradient = bench.random(heads, dim, 4).requires_grad_(), bench.random(*x.shape)
    got = convolve(x, filters, positions_of(lengths, bench.device), length)
    got.backward(gradient)

    exact_x, exact_filters = bench.exact(x), bench.exact(filters)
    documents = (F.pad(each.T, (3, 0)) for each in exact_x.flatten(1).split(lengths))
    convolved = [F.conv1d(each, exact_filters.view(-1, 1, 4), groups=heads * dim).T for each in documents]
    expected = F.silu(torch.cat(convolved)).view(x.shape)
    expected = length * F.normalize(expected, dim=2) if length else expected
    expected.backward(gradient.double())
    for pair in ((got, expected), (x.grad, exact_x.grad), (filters.grad, exact_filters.grad)):
        bench.check(*pair)


@pytest.mark.parametrize("dim", [128, 24])
def test_the_gated_norm_matches_torch(bench, dim):
    inputs = [
        x.requires_grad_() for x in (bench.random(70, 3, dim), bench.random(70, 5, dim)[:, :3], bench.random(dim))
    ]
    got, gradient = gated_norm(*inputs, 1e-2), bench.random(70, 3, dim)
    got.backward(gradient)
    x, gate, gain = exact = [bench.exact(each) for each in inputs]
    expected = F.rms_norm(x, (dim,), gain, 1e-2) * F.silu(gate)
    expected.backward(gradient.double())
    bench.check(got, expected)
    for ours, theirs in zip(inputs, exact, strict=True):
        bench.check(ours.grad, theirs.grad)
