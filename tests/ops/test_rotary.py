import pytest
import torch
import torch.nn.functional as F

from broadloom.comm.group import ALONE
from broadloom.ops import HeadNorms, Rotation, split_and_rotate


def rotate_half(x, rotation):
    cos, sin = (torch.cat([table, table], -1)[:, None].double() for table in (rotation.cos, rotation.sin))
    x, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = x.chunk(2, -1)
    return torch.cat([x * cos + torch.cat([-second, first], -1) * sin, rest], -1)


@pytest.mark.parametrize("normed", [None, "each head", "all heads"])
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "dim", "pairs"), [(7, 9, 3, 64, 32), (1, 2, 1, 10, 5), (5, 4, 4, 80, 12)]
)
def test_split_and_rotate_matches_the_half_split_convention(bench, tokens, heads, kv_heads, dim, pairs, normed):
    qkv = bench.random(tokens, (heads + 2 * kv_heads) * dim).requires_grad_()
    angles = 10 * bench.random(tokens, pairs, dtype=torch.float32)
    rotation = Rotation(angles.cos(), angles.sin())
    across = normed == "all heads"
    gains = [bench.weight(dim * (count if across else 1), mean=1) for count in (heads, kv_heads)]
    norms = HeadNorms(*gains, 1e-2, ALONE if across else None) if normed else None
    gradients = [  # each laid out in another way
        bench.random(heads, tokens, dim).transpose(0, 1),
        bench.random(tokens, kv_heads, dim),
        bench.random(dim, tokens, kv_heads).permute(1, 2, 0),
    ]
    got = split_and_rotate(qkv.clone(), rotation, heads, kv_heads, norms)
    torch.autograd.backward(got, gradients)

    exact = bench.exact(qkv)
    query, key, value = exact.view(tokens, -1, dim).split([heads, kv_heads, kv_heads], 1)
    if normed:
        query_norm, key_norm = bench.exact(norms.query.data), bench.exact(norms.key.data)
        query, key = (
            F.rms_norm(x.reshape(-1, len(gain)), gain.shape, gain, 1e-2).view_as(x)
            for x, gain in ((query, query_norm), (key, key_norm))
        )
    expected = rotate_half(query, rotation), rotate_half(key, rotation), value
    torch.autograd.backward(expected, [gradient.double() for gradient in gradients])
    for pair in zip(got, expected, strict=True):
        bench.check(*pair)
    bench.check(qkv.grad, exact.grad)
    if normed:
        bench.check(norms.query.grad, query_norm.grad)
        bench.check(norms.key.grad, key_norm.grad)
