import pytest
import torch

from broadloom.ops.quantised.nf4 import dequantize, quantize


@pytest.mark.slow
def test_codes_scales_and_values_are_those_of_bitsandbytes(bench):
    oracle = pytest.importorskip("bitsandbytes.functional")
    weights = bench.random(70, 128)
    weights[3, :64] = 0
    with torch.compiler.set_stance("force_eager"):
        packed, state = oracle.quantize_4bit(weights, blocksize=64, quant_type="nf4")
    blocks = quantize(weights)
    lively = state.absmax > 1e-30
    assert torch.equal(blocks[:, :8].view(torch.uint8)[lively], packed.view(-1, 32)[lively])
    assert torch.equal(blocks[:, 8].view(torch.float32)[lively], state.absmax[lively])
    codes = torch.stack([packed >> 4, packed & 15], -1).view(-1, 64).long()
    expected = (state.code[codes] * state.absmax[:, None]).flatten()
    assert torch.equal(dequantize(blocks, bench.dtype), expected.to(bench.dtype))


def test_dequantised_values_give_the_same_blocks_again(bench):
    blocks = quantize(bench.random(70, 128))
    assert torch.equal(dequantize(blocks, bench.dtype).cpu(), dequantize.__wrapped__(blocks.cpu(), bench.dtype))
    assert torch.equal(quantize(dequantize(blocks, torch.float32)), blocks)
