import pytest
import torch

from broadloom.attention import BlockPattern, LocalStride
from broadloom.config.schema import SparseAttentionConfig
from broadloom.errors import BroadloomError
from tests.attention.oracle import defined_mask, seeded_cases


@pytest.mark.parametrize("case", [case for case in seeded_cases(24, seed=1) if case.pattern is not None])
def test_token_mask_and_density_follow_the_definition(case):
    mask = defined_mask(case.pattern, 187, case.kv_heads)
    expected = mask.repeat_interleave(case.heads // case.kv_heads, dim=0)
    assert torch.equal(case.pattern.token_mask(187, case.heads, case.kv_heads), expected)
    assert case.pattern.density(187, case.kv_heads) == pytest.approx(mask.sum().item() / (len(mask) * 187 * 94))


@pytest.mark.parametrize(
    ("options", "kv_heads", "covers", "drops"),
    [
        ({"stride": 8}, 8, True, True),
        ({"stride": 3}, 4, True, True),
        ({"stride": 16}, 8, False, True),
        ({"stride": 4, "head_step": 2}, 4, False, True),
        ({"stride": 16, "dense_heads": 1}, 2, True, True),
        ({"stride": 4, "dense_heads": 2}, 2, True, False),
        ({"stride": 1}, 2, True, False),
    ],
)
def test_coverage_and_dropping(options, kv_heads, covers, drops):
    pattern = LocalStride(block=16, local_blocks=2, **options)
    for form in (pattern, BlockPattern(16, pattern.block_mask(1024, kv_heads))):
        assert (form.covers_past(kv_heads), form.drops_keys(kv_heads)) == (covers, drops)


def test_a_dilated_pattern_returns_to_keys_so_cannot_drop_them():
    assert not BlockPattern.from_function(lambda _, i, j: (i - j) % 2 == 0, block=16, tokens=128).drops_keys()


@pytest.mark.parametrize(
    "keeps", [lambda g, i, j: (i - j < 2) | ((j + g) % 3 == 0), lambda g, i, j: i - j < 2 or (j + g) % 3 == 0]
)
def test_from_function(keeps):
    pattern = BlockPattern.from_function(keeps, block=16, tokens=150, kv_heads=3)
    assert torch.equal(pattern.mask, LocalStride(block=16, local_blocks=2, stride=3).block_mask(150, 3))


def test_a_block_pattern_keeps_its_own_copy():
    mask = torch.ones(1, 2, 2, dtype=torch.bool)
    pattern = BlockPattern(16, mask)
    mask.zero_()
    assert pattern.density(32, 1) == 1


def test_draw():
    assert LocalStride(block=16, local_blocks=1, stride=2).draw(64, 2).splitlines() == [
        "head 0  head 1",
        "█       █",
        "██      ·█",
        "█·█     ·██",
        "█·██    ·█·█",
    ]


def test_from_config():
    config = SparseAttentionConfig(stride=3, sink_blocks=1, dense_layers=(0,))
    assert LocalStride.from_config(config) == LocalStride(block=64, local_blocks=16, stride=3, sink_blocks=1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LocalStride(block=48, stride=2), "16, 32, 64 or 128"),
        (lambda: LocalStride(stride=0), "stride"),
        (lambda: LocalStride(stride=2, local_blocks=1.5), "local_blocks"),
        (lambda: LocalStride(stride=2).token_mask(8, 3, 2), "multiple"),
        (lambda: BlockPattern(16, torch.ones(1, 2, 2)), "torch.bool"),
        (lambda: BlockPattern(16, torch.ones(2, 2, dtype=torch.bool)), "shape"),
    ],
)
def test_bad_patterns_are_refused(build, message):
    with pytest.raises(BroadloomError, match=message):
        build()
