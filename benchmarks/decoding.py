"""Decoding speed: python -m benchmarks.decoding [rollouts] [attention] [model] [transformers]

rollouts      sampled tokens/s of a 0.5B model on short prompts, prefill and all, beside transformers' generate
attention     one layer's decode step over a long S2 cache, beside each of torch's dense backends
model         the whole model's tokens/s at long context with S2 and with dense attention, and one real prefill of each
transformers  the same model in transformers' generate, with a static cache, which it compiles

At long context, caches are filled with random keys instead of a prompt's, for every contender: the time is the same.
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
from broadloom.generation.generator import Generator
from broadloom.generation.native_decoder import NativeDecoder
from broadloom.generation.sampling import Sampling
from broadloom.model.sources.initial import InitialWeights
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
LONG_STEPS = 96
ROLLOUT_SHAPE = {  # Qwen2.5-0.5B
    "model_type": "qwen2",
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 32_768,
}
ROLLOUTS, PROMPT_TOKENS, ROLLOUT_TOKENS = 256, 128, 256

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
    with mock.patch("broadloom.attention.cache_pages.prefill_attention", lambda q, *_, **__: (q[:, :1], None)):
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


def random_generator(shape: dict, sparse: SparseAttentionConfig | None = None) -> Generator:
    architecture = resolve_architecture(ModelConfig(architecture=shape, sparse_attention=sparse), None)
    return Generator(Transformer(architecture, InitialWeights(0, DEVICE), DEVICE, DTYPE), load_tokenizer(ModelConfig()))


def report_rate(name: str, work: Callable[[], int], runs: int = 3) -> None:
    """`work` returns how many tokens it has brought to the host. The median of some runs, after one that compiles."""
    rates = []
    for _ in range(1 + runs):
        started = time.perf_counter()
        rates.append(work() / (time.perf_counter() - started))
    print(f"{name:56} {statistics.median(rates[1:]):9,.0f} tokens/s", flush=True)


def time_our_rollouts(prompts: np.ndarray) -> None:
    generator, settings = random_generator(ROLLOUT_SHAPE), {"temperature": 1.0, "ignore_end": True, "seed": 0}

    def generate(count: int, **more: object) -> int:
        results = generator.generate(prompts[:count], ROLLOUTS, max_new_tokens=ROLLOUT_TOKENS, **settings, **more)
        return sum(len(result.token_ids) for result in results)

    def spread(count: int) -> int:
        budgets = np.random.default_rng(0).integers(16, 1025, count).tolist()
        samples = [
            generator.samples([prompts[place]], Sampling(max_new_tokens=budget, **settings), first=place)[0]
            for place, budget in enumerate(budgets)
        ]
        return sum(len(update.result.token_ids) for update in generator.run(samples, ROLLOUTS))

    report_rate(f"Broadloom, {ROLLOUTS} different prompts", partial(generate, ROLLOUTS))
    report_rate(f"Broadloom, {ROLLOUTS // 8} prompts with 8 samples each", partial(generate, ROLLOUTS // 8, samples=8))
    report_rate(f"Broadloom, {ROLLOUTS} prompts with top-p 0.9", partial(generate, ROLLOUTS, top_p=0.9))
    for count in (ROLLOUTS, len(prompts)):
        report_rate(f"Broadloom, {count} prompts with 16 to 1,024 new tokens", partial(spread, count), runs=1)
    report_rate("Broadloom, 1 prompt", partial(generate, 1))


def time_rollouts_in_transformers(prompts: np.ndarray) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    with DEVICE:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**ROLLOUT_SHAPE), dtype=DTYPE).eval()

    def generate(count: int, new: int) -> int:
        ids = torch.from_numpy(prompts[:count]).to(DEVICE)
        lengths = {"max_new_tokens": new, "min_new_tokens": new}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, **lengths)
        return output[:, PROMPT_TOKENS:].cpu().numel()

    # cuDNN's attention would make a new plan for each length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        report_rate(f"transformers, {ROLLOUTS} different prompts", partial(generate, ROLLOUTS, ROLLOUT_TOKENS), runs=1)
        report_rate("transformers, 1 prompt with 32 new tokens", partial(generate, 1, NEW_TOKENS), runs=1)


def compare_rollouts(_: argparse.Namespace) -> None:
    prompts = np.random.default_rng(0).integers(ROLLOUT_SHAPE["vocab_size"], size=(4 * ROLLOUTS, PROMPT_TOKENS))
    time_our_rollouts(prompts)
    time_rollouts_in_transformers(prompts)


def pretend_to_prefill(decoder: NativeDecoder, pack: list) -> Tensor:
    """Stands in for the prefill of one piece of one long prompt."""
    ((prompt, _, stop),) = pack
    ends = stop == len(prompt.tokens)
    for cache in decoder.caches if ends else ():
        for pool in cache.pools:
            pool.normal_()
    return random(int(ends), decoder._model.architecture.hidden_size)


def report_step(name: str, step: float, batch: int, note: str = "") -> float:
    print(f"{name:28} {batch / step:8,.0f} tokens/s {step * 1e3:7.2f} ms a step{note}", flush=True)
    return step


def time_our_model(name: str, sparse: SparseAttentionConfig | None, arguments: argparse.Namespace) -> float:
    generator = random_generator(SHAPES[arguments.shape], sparse)
    prompts = np.random.default_rng(0).integers(256, size=(arguments.batch, arguments.tokens - LONG_STEPS))
    prompt, stream = prompts[0], partial(generator.stream, batch_size=arguments.batch, temperature=0, ignore_end=True)
    with mock.patch.object(NativeDecoder, "_prefill_pack", pretend_to_prefill):
        updates = [(time.monotonic(), one) for one in stream(prompts, max_new_tokens=LONG_STEPS + 1)]
    times = [moment for moment, update in updates if update.prompt == 0]
    step = (times[LONG_STEPS] - times[LONG_STEPS // 3]) / (LONG_STEPS - LONG_STEPS // 3)  # tokens come in bursts
    report_step(name, step, arguments.batch, f", cache {updates[-1][1].result.cache_bytes / 2**30:.2f} GiB")

    list(stream([prompt[: len(prompt) // 4]], max_new_tokens=1))  # compiles
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds = next(stream([prompt], max_new_tokens=1)).result.prefill_seconds
    peak = torch.cuda.max_memory_allocated() / 2**30 if DEVICE.type == "cuda" else float("nan")
    print(f"{'':28} prefill of one prompt: {seconds:.2f} s, peak {peak:.1f} GiB", flush=True)
    return step


def compare_models(arguments: argparse.Namespace) -> None:
    sparse = time_our_model("Broadloom, S2 (16, 8)", SPARSE, arguments)
    dense = time_our_model("Broadloom, dense", None, arguments)
    print(f"S2 is {dense / sparse:.2f}x as fast as dense.", flush=True)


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
    step = statistics.median(stop - start for start, stop in pairwise(times[5:]))
    report_step("transformers, static cache", step, arguments.batch)


PARTS = {
    "rollouts": compare_rollouts,
    "attention": compare_attention,
    "model": compare_models,
    "transformers": time_transformers,
}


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
