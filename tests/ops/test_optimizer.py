import pytest
import torch

from broadloom.ops import AdamWStep, adamw, squared_norm


def scalar(value, like):
    return torch.tensor(float(value), device=like.device)


@pytest.mark.parametrize(("size", "decayed", "betas"), [(10_007, 4_099, (0.9, 0.999)), (4096, 0, (0.0, 0.95))])
def test_adamw_matches_torch(bench, size, decayed, betas):
    master = bench.random(size, dtype=torch.float32)
    start, moments, shadow = master.clone(), torch.zeros(2, size, device=bench.device), bench.random(size)
    parts = [bench.exact(part) for part in master.split([decayed, size - decayed])]
    groups = [{"params": [parts[0]], "weight_decay": 0.1}, {"params": [parts[1]], "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=0.1, betas=betas, eps=1e-3)
    for count in range(1, 6):
        grad = bench.random(size)
        parts[0].grad, parts[1].grad = (grad.double() / count).split([decayed, size - decayed])
        optimizer.step()
        step = AdamWStep(0.1, betas, 1e-3, 0.1, scalar(count, grad), scalar(1 / count, grad))
        adamw(master, grad, *moments, shadow, decayed, step)
        torch.testing.assert_close(master - start, (torch.cat(parts) - start).float(), rtol=1e-5, atol=2e-6)
    assert torch.equal(shadow, master.to(bench.dtype))


def test_a_skipped_step_changes_nothing(bench):
    state = bench.random(3, 1000, dtype=torch.float32).abs()
    before, grad = state.clone(), bench.random(1000) * torch.inf
    step = AdamWStep(0.1, (0.9, 0.95), 1e-8, 0.1, scalar(0, grad), scalar("nan", grad))
    adamw(state[0], grad, state[1], state[2], None, 1000, step)
    assert torch.equal(state, before)


@pytest.mark.parametrize("size", [0, 1, 300_007])
def test_squared_norm_is_accurate(bench, size):
    flat = bench.random(size) + 1
    torch.testing.assert_close(squared_norm(flat), flat.double().square().sum().float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("device", "size"), [("cpu", 2**25), pytest.param("cuda", 2**31 + 5, marks=pytest.mark.gpu)])
def test_a_long_sum_does_not_stall(device, size):
    flat = torch.full((size,), 3.0, dtype=torch.bfloat16, device=device)
    flat[-1] = 2**14
    assert squared_norm(flat).item() == pytest.approx(9 * (size - 1) + 2**28, rel=1e-6)
