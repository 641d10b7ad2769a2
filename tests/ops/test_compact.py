import pytest
import torch

from broadloom.ops import AdamWStep, descend, nesterov, stored_adamw
from broadloom.ops.optim.compact import Master, Moment


def step_of(count, device, lr=1e-3, betas=(0.9, 0.95)):
    return AdamWStep(lr, betas, 1e-12, 0.1, *torch.tensor([count, 1.0], device=device))


def compact_state(weights):
    def zeros(size, dtype):
        return torch.zeros(size, dtype=dtype, device=weights.device)

    size = len(weights)
    master = Master(zeros(size, torch.bfloat16), zeros(size, torch.int8))
    master.write(weights)
    return master, *(Moment(zeros(size, t), zeros(-(-size // 64), torch.float32)) for t in (torch.int8, torch.uint8))


def test_compact_adamw_stays_near_torch(bench):
    start = bench.random(1100, dtype=torch.float32) * 0.02
    master, mean, square = compact_state(start)
    exact, sizes = bench.exact(start), bench.random(1100, dtype=torch.float32).exp()
    optimizer = torch.optim.AdamW([exact], 1e-3, (0.9, 0.95), 1e-12, 0.1)
    for count in range(1, 7):
        grad = bench.random(1100, dtype=torch.float32) * sizes
        exact.grad = grad.double()
        optimizer.step()
        stored_adamw(grad, master, mean, square, 1100, step_of(count, bench.device))
    assert (master.read() - exact).norm() < 0.03 * (start - exact).norm()
    torch.testing.assert_close(master.shadow.float(), master.read(), rtol=2**-8, atol=0)
    # A checkpoint holds these in fp32, and must give the same codes back.
    again = compact_state(master.read())
    again[1].write(mean.read(bench.device))
    again[2].write(square.read(bench.device))
    torch.testing.assert_close(again, (master, mean, square), rtol=0, atol=0)


def test_compact_momentum_and_descent(bench):
    start, grad = bench.random(2, 1100, dtype=torch.float32)
    (master, momentum, _), direction, step = compact_state(start), grad.clone(), step_of(1, bench.device, lr=0.1)
    nesterov(direction, momentum, 0.9, step)
    descend(direction, master, 3.0, step)
    torch.testing.assert_close(master.read(), 0.99 * start - 0.3 * 0.19 * grad, rtol=1e-4, atol=1e-4)
    assert (momentum.read(bench.device) - 0.1 * grad).norm() < 0.02 * (0.1 * grad).norm()


def test_a_weight_whose_gradient_dies_beside_lively_ones_comes_to_rest():
    torch.manual_seed(0)
    (master, mean, square), sizes, steps = compact_state(torch.zeros(64)), torch.logspace(0, -12, 64), []
    for count in range(1, 301):
        grad, before = (torch.randn(64) + 1) * sizes, master.read()
        grad[1:] *= count < 20
        stored_adamw(grad, master, mean, square, 0, step_of(count, "cpu"))
        steps.append((master.read() - before).abs())
    assert torch.stack(steps).max() < 2e-3
    assert not torch.stack(steps)[-50:, 1:].any()


def test_steps_below_the_last_bit_add_up():
    master, *_ = compact_state(torch.full((64,), 1.5))
    for count in range(1, 201):
        descend(torch.ones(64), master, 1.0, step_of(count, "cpu", lr=2e-6))
    assert (1.5 - master.read()).tolist() == pytest.approx([200 * 2e-6 * 1.15] * 64, rel=0.15)
