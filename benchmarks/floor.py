"""The floor under a step's time: only its cuBLAS products and its cuDNN attention, back to back, on random data.

DeltaNet's recurrence counts for nothing in it.
"""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.cases import Figures
from benchmarks.workloads import Workload
from broadloom.spec.huggingface import architecture_from
from broadloom.spec.layers import Attention, Matmul
from broadloom.spec.parameters import round_up

HEAD_CHUNK = 4096


def measure(workload: Workload, steps: int) -> Figures:
    architecture = architecture_from(workload.architecture)
    tokens, layers = workload.micro_batch_size * workload.sequence_length, {}
    for block in dict.fromkeys(architecture.blocks):
        sides = [(m.linears[0].inputs, sum(linear.outputs for linear in m.linears)) for m in block.find(Matmul)]
        layers[block] = [_products(tokens, *size) for size in sides]
        layers[block] += [_attention(layer, tokens, workload.sequence_length) for layer in block.find(Attention)]
    work = [part for block in architecture.blocks for part in layers[block]]
    work += [_products(HEAD_CHUNK, architecture.hidden_size, round_up(architecture.vocab_size, 64))] * (
        tokens // HEAD_CHUNK
    )
    for _ in range(steps):  # only the last is timed, once the card's clock has settled
        start = time.perf_counter()
        for part in work * (workload.batch_size // workload.micro_batch_size):
            part()
        torch.cuda.synchronize()
    return {"tokens_per_s": workload.tokens / (time.perf_counter() - start)}


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _products(tokens: int, inputs: int, outputs: int) -> Callable[[], object]:
    x, weight, gradient = _random(tokens, inputs), 0.02 * _random(outputs, inputs), _random(tokens, outputs)
    return lambda: (x @ weight.T, gradient @ weight, gradient.T @ x)


def _attention(layer: Attention, tokens: int, length: int) -> Callable[[], object]:
    """A window costs at least as much as rows of its own length."""
    length = min(length, layer.window or length)
    *qkv, gradient = (
        _random(tokens // length, length, count, layer.head_dim).transpose(1, 2).requires_grad_()
        for count in (layer.heads, layer.kv_heads, layer.kv_heads, layer.heads)
    )

    @sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True)
    def run() -> object:
        return torch.autograd.grad(F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True), qkv, gradient)

    return run
