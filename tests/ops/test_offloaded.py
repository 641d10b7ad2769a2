import pytest
import torch

from broadloom.ops import AdamWStep, adamw, halve_master, offloaded_adamw, restore_master


def test_halving_loses_no_bit():
    """Every finite upper half, with lower halves on both sides of the cast's tie."""
    lowers = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    master = (torch.arange(2**16)[:, None] << 16 | lowers).int().view(torch.float32)
    master = master[master.isfinite()]
    squares, shadow = torch.rand_like(master).round(decimals=1), master.bfloat16()
    restored = restore_master(*halve_master(master, squares, shadow), shadow)
    assert torch.equal(torch.stack(restored).view(torch.int32), torch.stack([master, squares]).view(torch.int32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_steps_are_bitwise_those_of_adamw(bench, dtype):
    """The second step is skipped, and some weights never get a gradient."""
    size, decayed, halved = 70_007, 4_099, dtype == torch.bfloat16
    master = bench.random(size, dtype=torch.float32)
    moments, shadow = torch.zeros(2, size, device=bench.device), master.to(dtype, copy=True)
    lower, squares = halve_master(master, moments[1], shadow) if halved else (None, moments[1])
    own_shadow = shadow.clone()

    def on_host(tensor):
        return tensor.cpu().pin_memory() if tensor.is_cuda else tensor.clone()

    means, squares, lower = on_host(moments[0]), on_host(squares), on_host(lower) if halved else None
    for count, scale in [(1, 0.3), (1, torch.nan), (2, 1.0), (3, 0.7)]:
        grad = bench.random(size, dtype=torch.float32) * (torch.arange(size, device=bench.device) % 7)
        step = AdamWStep(0.1, (0.9, 0.95), 1e-8, 0.1, *master.new_tensor([[count] * 4, [scale] * 4])[:, 0])
        adamw(master, grad, *moments, shadow, decayed, step)
        offloaded_adamw(own_shadow, grad, means, squares, lower, decayed, step)
    assert torch.equal(own_shadow, shadow)
    found = restore_master(lower, squares, own_shadow.cpu()) if halved else (own_shadow.cpu(), squares)
    assert torch.equal(torch.stack([*found, means]), torch.stack([master, moments[1], moments[0]]).cpu())
