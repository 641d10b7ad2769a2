from dataclasses import replace

import pytest
import torch

from broadloom.attention import LocalStride, attention, attention_backend, prefill_attention
from broadloom.errors import BroadloomError
from tests.attention.oracle import Case, random_blocks, seeded_cases, with_gradients

pytestmark = pytest.mark.slow

STRIPES = LocalStride(block=16, local_blocks=2, stride=4)


def ours(case, **options):
    bounds = case.bounds()
    return lambda q, k, v: attention(q, k, v, case.pattern, cu_seqlens=bounds, window=case.window, **options)


@pytest.mark.parametrize("case", list(seeded_cases(32, seed=0, longest=300)))
def test_output_and_gradients_match_masked_attention(case):
    inputs = case.inputs(torch.float64)
    found = with_gradients(ours(case), *inputs)
    torch.testing.assert_close(found, with_gradients(case.masked, *inputs))
    assert found[0].is_contiguous()


@pytest.mark.parametrize(
    "change",
    [
        {"pattern": replace(STRIPES, offset=1)},
        {"pattern": replace(STRIPES, local_blocks=3)},
        {"window": 99},
        {"window": 101},
    ],
)
def test_a_slightly_wrong_mask_is_noticed(change):
    case = Case(STRIPES, 150, window=100)
    q, k, v, _ = case.inputs()
    assert (ours(case)(q, k, v) - replace(case, **change).masked(q, k, v)).abs().max() > 0.01


@pytest.mark.parametrize("pattern", [replace(STRIPES, dense_heads=1), random_blocks(16, 10, 4)])
def test_a_rank_with_some_heads_gets_their_global_stripes(pattern):
    case = Case(pattern, 150, heads=8, kv_heads=4)
    q, k, v, _ = case.inputs()
    share = ours(case, kv_head_offset=2, total_kv_heads=4)(q[:, :, 4:], k[:, :, 2:], v[:, :, 2:])
    torch.testing.assert_close(share, case.masked(q, k, v)[:, :, 4:])


@pytest.mark.parametrize("pattern", [None, STRIPES])
def test_scale(pattern):
    case = Case(pattern, 70)
    inputs = case.inputs(torch.float64)
    expected = with_gradients(lambda *qkv: case.masked(*qkv, scale=0.7), *inputs)
    torch.testing.assert_close(with_gradients(ours(case, scale=0.7), *inputs), expected)


@pytest.mark.parametrize("queries", [1, 37, 200])
@pytest.mark.parametrize("case", [Case(None, 200, window=50), Case(STRIPES, 200, batch=2)])
def test_prefill_gives_the_last_rows_and_their_log_sum_exp(case, queries):
    q, k, v, _ = case.inputs()
    out, lse = prefill_attention(q[:, -queries:], k, v, case.pattern, window=case.window)
    scores = torch.einsum("bthd,buhd->bhtu", q, k.repeat_interleave(2, dim=2)) / case.dim**0.5
    torch.testing.assert_close(out, case.masked(q, k, v)[:, -queries:])
    torch.testing.assert_close(lse, scores.masked_fill(~case.mask(), -torch.inf).logsumexp(-1)[..., -queries:])


def test_skipped_blocks_are_never_read():
    case = Case(STRIPES, 256, heads=1, kv_heads=1)
    q, k, v, _ = case.inputs()
    expected = case.masked(q, k, v)[:, 128:]
    k[:, 16:64] = v[:, 16:64] = torch.nan
    torch.testing.assert_close(ours(case)(q, k, v)[:, 128:], expected)


def test_autocast_sets_the_type():
    case = Case(STRIPES, 70)
    q, k, v, _ = case.inputs()
    with torch.autocast("cpu", torch.bfloat16):
        out = ours(case)(q, k, v.bfloat16())
    assert torch.equal(out, ours(case)(q.bfloat16(), k.bfloat16(), v.bfloat16()))


@pytest.mark.parametrize("case", [Case(None, 0), Case(STRIPES, (0, 0)), Case(STRIPES, 40, batch=0)])
def test_no_tokens(case):
    q, k, v, grad_out = case.inputs()
    assert [x.shape for x in with_gradients(ours(case), q, k, v, grad_out)] == [q.shape, q.shape, k.shape, v.shape]


@pytest.mark.parametrize("case", [Case(None, 40), Case(STRIPES, (70, 0, 9)), Case(random_blocks(16, 5, 2), 70)])
def test_compiles_as_one_graph(case):
    torch.compiler.reset()
    compiled = torch.compile(ours(case), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, *case.inputs()), with_gradients(case.masked, *case.inputs()))


def test_one_compiled_graph_serves_any_documents():
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, lengths in (("default", (70, 0, 9, 1, 1)), ("fail_on_recompile", (5, 50, 41, 3))):
        case = Case(STRIPES, lengths)
        q, k, v, _ = (tensor.contiguous() for tensor in case.inputs())
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(q, k, v, STRIPES, cu_seqlens=case.bounds()), case.masked(q, k, v))


def test_the_cpu_takes_the_torch_backend():
    assert attention_backend(torch.empty(1, 256, 2, 64, dtype=torch.bfloat16)) == "torch"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens": torch.tensor([0, 30])}, "end at the 40 tokens"),
        ({"cu_seqlens": torch.tensor([0, 30, 20, 40])}, "never fall"),
        ({"cu_seqlens": [0, 40]}, "int32 tensor"),
        ({"cu_seqlens": None}, "batch, tokens, heads, dim"),
        ({"q": torch.zeros(40, 3, 16)}, "multiple"),
        ({"q": torch.zeros(30, 4, 16)}, "prefill_attention"),
        ({"q": torch.zeros(40, 4, 16).half()}, "Cast all three"),
        ({"window": 0}, "window"),
        ({"scale": -1.0}, "scale"),
        ({"kv_head_offset": 1}, "total_kv_heads"),
        ({"pattern": "s2"}, "LocalStride"),
        ({"pattern": replace(STRIPES, dense_heads=3)}, "dense_heads"),
        ({"pattern": random_blocks(16, 2, 2)}, "at least 3 blocks"),
        ({"pattern": random_blocks(16, 3, 4)}, "for 4 heads"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    q, k, v, _ = Case(None, (40,)).inputs()
    with pytest.raises(BroadloomError, match=message):
        attention(**{"q": q, "k": k, "v": v, "cu_seqlens": torch.tensor([0, 40]), **change})


def test_prefill_refuses_to_lose_a_gradient():
    q, k, v, _ = Case(None, 8).inputs()
    with pytest.raises(BroadloomError, match="no_grad"):
        prefill_attention(q.clone().requires_grad_(), k, v)
