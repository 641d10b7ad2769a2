import pytest
import torch

from broadloom.ops import Rotation, feed_forward, products, rotated_product
from broadloom.ops.cards import is_hopper


@pytest.mark.parametrize(("tokens", "width", "depth"), [(5, 192, 320), (16, 3072, 2048), (1, 16384, 896)])
def test_products_of_a_few_rows_match_their_references(bench, monkeypatch, tokens, width, depth):
    small_and_interpreted = bench.way == "interpreter" and width == 192
    if not (small_and_interpreted or (bench.dtype == torch.bfloat16 and is_hopper(torch.device(bench.device)))):
        pytest.skip("these kernels are for bf16 on Hopper")
    from broadloom.ops.kernels import few_rows

    x, matrix, bias = bench.random(tokens, depth), bench.random(width, depth) * depth**-0.5, bench.random(width)
    angles = 3 * bench.random(tokens, 32, dtype=torch.float32)
    exact = x.double().cpu(), matrix.double().cpu()
    monkeypatch.undo()  # from here on, ops on a CPU run their references

    bench.check(few_rows.product(x, matrix, bias).cpu(), products.product(*exact, bias.double().cpu()))
    for curve in ("silu", "gelu"):
        pairs = few_rows.product_then_swiglu(x, matrix, curve), feed_forward.product_then_swiglu(*exact, curve)
        for got, expected in zip(*pairs, strict=True):
            bench.check(got.cpu(), expected)
    got = few_rows.product_then_rotate(x, matrix, Rotation(angles.cos(), angles.sin()), turned=2)
    rotation = Rotation(angles.cos().cpu(), angles.sin().cpu())
    bench.check(got.cpu(), rotated_product.product_then_rotate(*exact, rotation, 2))
