"""Decoding speed at long context: python -m benchmarks.decoding [attention] [model] [transformers]

attention     one layer's decode step over an S2 cache, beside each of torch's dense backends
model         the whole model's tokens/s with S2 and with dense attention, and one real prefill of each
transformers  the same model in transformers' generate, with a static cache, which it compiles

Whole-model caches are filled with random keys instead of a prompt's, for every contender: the time is the same.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.workloads import SHAPES
from broadloom.attention import KVCache, LocalStride
from broadloom.config.schema import ModelConfig, SparseAttentionConfig
from broadloom.generation.decoder import Decoder
from broadloom.generation.generator import Generator
from broadloom.model.initial import InitialWeights
from broadloom.model.standalone import Transformer
from broadloom.spec.huggingface import resolve_architecture
from broadloom.text import load_tokenizer

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16
SPARSE = SparseAttentionConfig(block=64, local_blocks=16, stride=8)
HEADS, KV_HEADS, DIM = 32, 8, 128
H100_BYTES_PER_SECOND = 3.35e12
CALLS, REPLAYS = 8, 6
NEW_TOKENS = 32

random = partial(torch.randn, dtype=DTYPE, device=DEVICE)


def graph_seconds(call: Callable[[], object]) -> float:
    """The median time of a call inside a CUDA graph, so that no contender pays for its launches."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(stop) for start, stop in pairwise(events)) / 1e3 / CALLS


def report(name: str, seconds: float, size: int) -> float:
    share = size / seconds / H100_BYTES_PER_SECOND
    print(f"{name:38} {seconds * 1e6:8.1f} us {size / 2**20:6.0f} MiB {share:6.1%} of an H100's 3.35 TB/s", flush=True)
    return seconds


def time_our_attention(pattern: LocalStride | None, q: Tensor, k: Tensor, v: Tensor) -> float:
    """q is [batch, heads, dim], and k and v [batch, kv heads, tokens, dim]. The first step is checked against torch."""
    batch, _, tokens, _ = k.shape
    filled = tokens - 2 - CALLS * REPLAYS
    cache = KVCache(
        pattern, batch=batch, max_tokens=tokens, kv_heads=KV_HEADS, head_dim=DIM, dtype=DTYPE, device=DEVICE
    )
    with mock.patch("broadloom.attention.cache.prefill_attention", lambda q, *_, **__: (q[:, :1], None)):
        prompt_keys, prompt_values = (x[:, :, :filled].transpose(1, 2) for x in (k, v))
        cache.prefill(prompt_keys, prompt_keys, prompt_values)  # only stores them
    step = partial(cache.decode, q, k[:, :, filled], v[:, :, filled])

    scores = q[-1].view(KV_HEADS, -1, DIM).float() @ k[-1, :, : filled + 1].float().mT * DIM**-0.5
    if pattern:
        blocks, heads = torch.arange(filled + 1, device=DEVICE) // pattern.block, torch.arange(KV_HEADS, device=DEVICE)
        scores.masked_fill_(~pattern.keeps(heads[:, None, None], blocks[-1], blocks, KV_HEADS), -torch.inf)
    expected = (scores.softmax(dim=-1) @ v[-1, :, : filled + 1].float()).flatten(0, 1)
    assert (step()[-1] - expected).norm() < 0.01 * expected.norm(), "the decode kernel is wrong"
    return report(f"Broadloom, {'S2 (16, 8)' if pattern else 'dense'}", graph_seconds(step), cache.nbytes)


def compare_attention(arguments: argparse.Namespace) -> None:
    q = random(arguments.batch, HEADS, DIM)
    k, v = random(2, arguments.batch, KV_HEADS, arguments.tokens, DIM)
    sparse = time_our_attention(LocalStride.from_config(SPARSE), q, k, v)
    time_our_attention(None, q, k, v)
    # With one token there is no causal mask, so a group's heads can also pose as the tokens of one head.
    forms = {"enable_gqa": q[:, :, None], "heads as tokens": q.unflatten(1, (KV_HEADS, -1))}
    dense = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        for form, queries in forms.items():
            name = f"torch {backend.name.split('_')[0].lower()}, {form}"
            try:
                with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                    call = partial(scaled_dot_product_attention, queries, k, v, enable_gqa=form == "enable_gqa")
                    dense.append(report(name, graph_seconds(call), k.nbytes + v.nbytes))
            except RuntimeError as error:
                print(f"{name:38} doesn't run: {str(error)[:60]}")
    print(f"S2 is {min(dense) / sparse:.2f}x as fast as torch's fastest dense decode.", flush=True)


def pretend_to_prefill(decoder: Decoder, row: int, tokens: Tensor, vocabulary: int) -> Tensor:
    for cache in decoder.caches:
        cache._store.keys[row].normal_()
        cache._store.values[row].normal_()
        cache.lengths[row] = len(tokens)
    return random(vocabulary)


def report_steps(name: str, times: list[float], batch: int, note: str = "") -> None:
    step = statistics.median(stop - start for start, stop in pairwise(times[4:]))
    print(f"{name:28} {batch / step:8,.0f} tokens/s {step * 1e3:7.2f} ms a step{note}", flush=True)


def time_our_model(name: str, sparse: SparseAttentionConfig | None, arguments: argparse.Namespace) -> None:
    architecture = resolve_architecture(
        ModelConfig(architecture=SHAPES[arguments.shape], sparse_attention=sparse), None
    )
    model = Transformer(architecture, InitialWeights(0, DEVICE), DEVICE, DTYPE)
    generator = Generator(model, load_tokenizer(ModelConfig()))
    prompt = np.random.default_rng(0).integers(256, size=arguments.tokens - NEW_TOKENS)
    stream = partial(generator.stream, batch_size=arguments.batch, temperature=0, ignore_end=True)

    def prefill(decoder: Decoder, row: int, tokens: Tensor) -> Tensor:
        return pretend_to_prefill(decoder, row, tokens, architecture.vocab_size)

    with mock.patch.object(Decoder, "prefill", prefill):
        updates = [(time.monotonic(), one) for one in stream([prompt] * arguments.batch, max_new_tokens=NEW_TOKENS)]
    times = [moment for moment, update in updates if update.prompt == 0]
    report_steps(name, times, arguments.batch, f", cache {updates[-1][1].result.cache_bytes / 2**30:.2f} GiB")

    list(stream([prompt[: len(prompt) // 4]], max_new_tokens=1))  # compiles
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds = next(stream([prompt], max_new_tokens=1)).result.prefill_seconds
    peak = torch.cuda.max_memory_allocated() / 2**30 if DEVICE.type == "cuda" else float("nan")
    print(f"{'':28} prefill of one prompt: {seconds:.2f} s, peak {peak:.1f} GiB", flush=True)


def compare_models(arguments: argparse.Namespace) -> None:
    time_our_model("Broadloom, S2 (16, 8)", SPARSE, arguments)
    time_our_model("Broadloom, dense", None, arguments)


def time_transformers(arguments: argparse.Namespace) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

    config, filled = AutoConfig.for_model(**SHAPES[arguments.shape], eos_token_id=None), arguments.tokens - NEW_TOKENS
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
    cache = StaticCache(config, max_cache_len=arguments.tokens)
    keys = random(arguments.batch, config.num_key_value_heads, filled - 1, config.head_dim)
    for layer in range(config.num_hidden_layers):
        cache.update(keys, keys, layer)
    del keys
    prompt, times = torch.randint(256, (arguments.batch, filled), device=DEVICE), []
    clock = mock.Mock(put=lambda _: times.append(time.monotonic()))  # is handed each token once it is on the host
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        past_key_values=cache,
        max_new_tokens=NEW_TOKENS // 2,
        do_sample=False,
        streamer=clock,
    )
    report_steps("transformers, static cache", times[1:], arguments.batch)


PARTS = {"attention": compare_attention, "model": compare_models, "transformers": time_transformers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--tokens", type=int, default=131_072)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(PARTS) or ("attention" in arguments.parts and DEVICE.type == "cpu"):
        parser.error(f"the parts are {', '.join(PARTS)}, and attention needs a GPU")
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print(f"{device}, torch {torch.__version__}, batch {arguments.batch}, {arguments.tokens:,} tokens", flush=True)
    for part in arguments.parts:
        PARTS[part](arguments)


if __name__ == "__main__":
    main()
