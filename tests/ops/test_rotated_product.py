import pytest
import torch

from broadloom.ops import Rotation, rotated_heads, rotated_product


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(3, 1, 16), (4, 4, 64), (4, 2, 128)])
def test_rotated_heads_match_torch(bench, monkeypatch, heads, kv_heads, dim):
    """The two wide cases take the fused product, with a ragged last tile."""
    tokens = 7 if dim == 16 else 23_003 if bench.device == "cuda" else 387
    if dim > 16 and (bench.way == "interpreter" or bench.is_hopper_bf16):
        monkeypatch.setattr(rotated_product, "plain_product_then_rotate", None)
    x, weight = bench.random(tokens, 128).requires_grad_(), bench.weight((heads + 2 * kv_heads) * dim, 128, std=0.1)
    angles = 3 * bench.random(tokens, dim // 2, dtype=torch.float32)
    gradient = bench.random(tokens, heads + 2 * kv_heads, dim)
    got = torch.cat(rotated_heads(x, weight, Rotation(angles.cos(), angles.sin()), heads, kv_heads), 1)
    got.backward(gradient)

    exact_x, exact_weight = bench.exact(x), bench.exact(weight.data)
    query_key, value = (exact_x @ exact_weight.T).view(got.shape).split([heads + kv_heads, kv_heads], 1)
    turned = torch.complex(*query_key.chunk(2, -1)) * torch.exp(1j * angles.double())[:, None]
    expected = torch.cat([torch.cat([turned.real, turned.imag], -1), value], 1)
    expected.backward(gradient.double())
    bench.check(got, expected)
    bench.check(x.grad, exact_x.grad)
    bench.check(weight.grad, exact_weight.grad)
