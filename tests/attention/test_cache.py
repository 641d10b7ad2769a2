"""The cache must give what attention over the whole sequence gives, and hold no more than its pattern needs."""

import gc

import pytest
import torch

from broadloom.attention import BlockPattern, KVCache, LocalStride, attention
from broadloom.errors import BroadloomError
from tests.attention.oracle import Case, defined_mask, random_blocks

STRIDE = LocalStride(block=16, local_blocks=2, stride=3)
UNEVEN = LocalStride(block=16, local_blocks=1, stride=4, offset=1, dense_heads=1, sink_blocks=1)
CASES = {
    "dense": Case(None, 150, batch=2),
    "stride": Case(STRIDE, 150, batch=3),
    "uneven heads": Case(UNEVEN, 150, heads=9, kv_heads=3, dim=24, batch=2),
    "window": Case(None, 150, window=21, batch=2),
    "stride in a window": Case(STRIDE, 150, window=70, batch=2),
    "blocks": Case(random_blocks(16, 10, 2), 150, batch=2),
    "few blocks in a window": Case(random_blocks(16, 12, 1, share=0.2), 150, window=50, heads=2, batch=2),
}
LARGE = {
    "stride": Case(LocalStride(local_blocks=4, stride=8), 1500, heads=32, kv_heads=8, dim=128, batch=3),
    "dense": Case(None, 1100, heads=9, kv_heads=3, dim=64, batch=2),
}


def cache_for(case, dtype=torch.float32, device="cpu"):
    sizes = {"batch": case.batch, "max_tokens": case.lengths, "kv_heads": case.kv_heads, "head_dim": case.dim}
    cache = KVCache(case.pattern, window=case.window, dtype=dtype, device=device, **sizes)
    cache._paged.pools[0].fill_(torch.nan)  # what was never written must never be read
    return cache


def check(case, cache, prompts, steps, chunk, decode=None, dtype=torch.float32, device="cpu"):
    """Prefill uneven prompts in chunks, then decode all rows together, comparing every position."""
    q, k, v, _ = case.inputs(dtype, device)
    expected = case.masked(q.float(), k.float(), v.float())
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    for row, length in enumerate(prompts):
        for start in range(0, length, chunk):
            part = (slice(row, row + 1), slice(start, min(start + chunk, length)))
            output = cache.prefill(q[part], k[part], v[part], row=row)
            torch.testing.assert_close(output.float(), expected[part], atol=tolerance, rtol=tolerance)
    for step in range(steps):
        now = (torch.arange(case.batch), torch.tensor(prompts) + step)
        output = (decode or cache.decode)(q[now], k[now], v[now])
        torch.testing.assert_close(output.float(), expected[now], atol=tolerance, rtol=tolerance)
    assert cache.lengths.tolist() == [length + steps for length in prompts]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_position_matches_full_attention_also_after_a_reset(case):
    cache = cache_for(case)
    check(case, cache, [0, 45, 16][: case.batch], steps=105, chunk=7)
    cache.reset()
    check(case, cache, [131, 64, 1][: case.batch], steps=19, chunk=100)


@pytest.mark.parametrize(
    ("name", "splits"), [("stride", 1), ("uneven heads", 3), ("stride in a window", 2), ("blocks", 3)]
)
def test_the_kernels_match_full_attention(name, splits, monkeypatch):
    kernels = pytest.importorskip("broadloom.attention.decode_kernels")
    device = "cuda" if torch.cuda.is_available() else "cpu"  # on a CPU, Triton's interpreter runs them
    monkeypatch.setattr(kernels, "TUNING", kernels.Tuning(tile_bytes=2048))
    monkeypatch.setattr(kernels, "STORED_TOGETHER", 128)
    case, cache = CASES[name], cache_for(CASES[name], device=device)
    cache._paged.implementation, cache._splits = kernels, splits
    check(case, cache, [127, 0, 47][: case.batch], steps=2, chunk=200, device=device)


@pytest.mark.parametrize("splits", [1, 2])
def test_the_kernels_count_a_sink_once(splits):
    kernels = pytest.importorskip("broadloom.attention.decode_kernels")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 41, heads, 16, generator=generator).to(device) for heads in (4, 2, 2))
    cache, sinks = (
        KVCache(batch=1, max_tokens=64, kv_heads=2, head_dim=16, dtype=q.dtype, device=device),
        q[0, 0, :, 0] + 3,
    )
    cache.prefill(q[:, :40], k[:, :40], v[:, :40])
    step = kernels.Step(cache._paged.table, *torch.tensor([[0], [40]], device=device), splits)
    output = step(cache._paged.pools[0], q[:, 40], k[:, 40], v[:, 40], 0.25, None, sinks)
    torch.testing.assert_close(output, attention(q, k, v, sinks=sinks)[:, 40])


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CASES.values(), *LARGE.values()], ids=[*CASES, *(f"large {name}" for name in LARGE)])
def test_a_replayed_graph_matches_full_attention(case):
    dtype = torch.bfloat16 if case in LARGE.values() else torch.float32
    cache, graph = cache_for(case, dtype, "cuda"), torch.cuda.CUDAGraph()
    inputs = [x[:, 0].clone() for x in case.inputs(dtype, "cuda")[:3]]
    cache.decode(*inputs)
    with torch.cuda.graph(graph):
        output = cache.decode(*inputs)
    cache.reset()

    def replay(*new):
        torch._foreach_copy_(inputs, list(new))
        graph.replay()
        return output

    steps = case.lengths * 2 // 3
    check(case, cache, [case.lengths - steps, 0, 17][: case.batch], steps, 203, replay, dtype, "cuda")


def test_rows_are_prefilled_together_and_reset_alone():
    case, cache = CASES["stride"], cache_for(CASES["stride"])
    q, k, v, _ = case.inputs()
    expected = case.masked(q, k, v, scale=0.5)
    torch.testing.assert_close(cache.prefill(q[:, :99], k[:, :99], v[:, :99], scale=0.5), expected[:, :99])
    cache.reset(1)
    now = (torch.arange(3), torch.tensor([99, 0, 99]))
    torch.testing.assert_close(cache.decode(q[now], k[now], v[now], scale=0.5), expected[now])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_head_has_as_many_slots_as_it_ever_needs_at_once(case):
    mask = defined_mask(case.pattern, 160, case.kv_heads, case.window).view(-1, 10, 16, 10, 16).any(4).any(2)
    read_from_now_on = mask.flip(1).cummax(dim=1).values.flip(1).tril()
    assert cache_for(case)._paged.slots.counts == read_from_now_on.sum(2).amax(1).tolist()


def requested_bytes():
    gc.collect()
    return torch.cuda.memory_stats().get("requested_bytes.all.current", 0)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tokens", [32768, 131072])
@pytest.mark.parametrize(("local", "stride"), [(16, 8), (64, 8), (1, 16)])
def test_the_bytes_are_those_that_the_last_query_reads(device, tokens, local, stride):
    pattern, blocks = LocalStride(local_blocks=local, stride=stride), tokens // 64
    block, head = torch.arange(blocks), torch.arange(8)[:, None]
    read = (block >= blocks - local) | ((block + head * max(1, stride // 8)) % stride == 0)
    needed = int(read.sum()) * 64 * 128 * 2 * 2
    before = requested_bytes() if device == "cuda" else 0
    cache = KVCache(pattern, batch=1, max_tokens=tokens, kv_heads=8, head_dim=128, dtype=torch.bfloat16, device=device)
    assert needed <= cache.nbytes <= 1.01 * needed
    if device == "cuda":
        assert needed <= requested_bytes() - before <= 1.05 * needed


def test_a_pattern_that_reads_nothing_gives_zeros():
    case = Case(BlockPattern(16, torch.zeros(1, 3, 3, dtype=torch.bool)), 40)
    check(case, cache_for(case), [20], steps=20, chunk=20)


def test_misuse_is_refused_and_changes_nothing():
    case = Case(STRIDE, 20, batch=2)
    cache, (q, k, v, _) = cache_for(case), case.inputs()
    cache.prefill(q[:1], k[:1], v[:1])
    for call, message in [
        (lambda: cache.decode(q[:, 0], k[:, 0], v[:, 0]), "max_tokens is 20"),
        (lambda: cache.prefill(q, k, v), "max_tokens is 20"),
        (lambda: cache.prefill(q, k, v, row=1), "has 2 rows"),
        (lambda: cache.prefill(q[:1], k[:1], v[:1], row=1, scale=0), "scale must be positive"),
        (lambda: cache.decode(q[:1, 0], k[:1, 0], v[:1, 0]), "each of its 2 rows"),
        (lambda: cache.decode(q[:, :1], k[:, :1], v[:, :1]), r"as \[batch, 2, 16\]"),
        (lambda: cache.prefill(q.double(), k.double(), v.double()), "in torch.float32"),
        (lambda: cache_for(Case(random_blocks(16, 2, 1), 33)), "describes 32 tokens"),
    ]:
        with pytest.raises(BroadloomError, match=message):
            call()
    assert cache.lengths.tolist() == [20, 0]
