"""The floor under a step's time: only its cuBLAS products and its cuDNN attention, back to back, on random data."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.cases import Figures
from benchmarks.workloads import Workload

HEAD_CHUNK = 4096


def measure(workload: Workload, steps: int) -> Figures:
    shape, tokens = workload.architecture, workload.micro_batch_size * workload.sequence_length
    hidden, mlp, heads = shape["hidden_size"], shape["intermediate_size"], shape["num_attention_heads"]
    qkv = hidden // heads * (heads + 2 * shape["num_key_value_heads"])
    layer = [_products(tokens, *size) for size in [(hidden, qkv), (hidden, hidden), (hidden, 2 * mlp), (mlp, hidden)]]
    work = [*layer, _attention(workload)] * shape["num_hidden_layers"]
    work += [_products(HEAD_CHUNK, hidden, shape["vocab_size"])] * (tokens // HEAD_CHUNK)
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


def _attention(workload: Workload) -> Callable[[], object]:
    shape, rows = workload.architecture, (workload.micro_batch_size, workload.sequence_length)
    heads, kv_heads = shape["num_attention_heads"], shape["num_key_value_heads"]
    *qkv, gradient = (
        _random(*rows, count, shape["hidden_size"] // heads).transpose(1, 2).requires_grad_()
        for count in (heads, kv_heads, kv_heads, heads)
    )

    @sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
    def run() -> object:
        return torch.autograd.grad(F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True), qkv, gradient)

    return run
