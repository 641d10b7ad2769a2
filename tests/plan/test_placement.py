import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broadloom.config.schema import LoraConfig, ParallelConfig
from broadloom.errors import ConfigError
from broadloom.plan.layout.feasibility import make_grid
from broadloom.plan.layout.grid import Grid
from tests.plan.jobs import LLAMA_1B, LLAMA_70B, TINY, changed, scheduled


def test_ranks_that_are_left_over_are_data_parallel():
    parallel = ParallelConfig(tensor=4, context=2, pipeline=2, shard_ranks=4)
    assert make_grid(parallel, LLAMA_70B, 64) == Grid(pipeline=2, data=4, context=2, tensor=4, shards=4)
    assert make_grid(ParallelConfig(tensor=16), LLAMA_70B, 32) == Grid(data=2, tensor=16, shards=2)


@pytest.mark.parametrize(
    ("keys", "ranks", "message"),
    [
        ({"tensor": 3}, 6, r"parallel.tensor: 3 ranks can't share 4 attention heads.*\n  parallel.tensor=2\n"),
        ({"tensor": 2, "context": 4}, 8, r"parallel.context: the head count is the limit(.*\n)+  parallel.context=2\n"),
        ({"pipeline": 2}, 1, r"needs a multiple of 2 ranks.*\n  parallel.pipeline=1$"),
        ({"pipeline": 2, "stages_per_rank": 4}, 2, r"can't fill 8 stages.*\n  parallel.stages_per_rank=3\n"),
        ({"pipeline": 2, "stages_per_rank": 2, "schedule": "1f1b"}, 2, r"one stage a rank"),
        ({"shard_ranks": 4}, 6, r"groups of 4 don't divide the 6 ranks.*\n  parallel.shard_ranks=3\n"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest(keys, ranks, message):
    with pytest.raises(ConfigError, match=message):
        make_grid(ParallelConfig(**keys), TINY, ranks)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.integers(1, 48), st.lists(st.integers(1, 8), min_size=5, max_size=5), st.sampled_from(["depth_first", "1f1b"])
)
def test_every_suggested_layout_works(ranks, sizes, schedule):
    architecture = changed(TINY, num_attention_heads=12, num_key_value_heads=3, intermediate_size=60)
    keys = dict(zip(("tensor", "context", "pipeline", "stages_per_rank", "shard_ranks"), sizes, strict=True))
    try:
        options = [{}] if make_grid(ParallelConfig(schedule=schedule, **keys), architecture, ranks) else []
    except ConfigError as error:
        options = [dict(re.findall(r"parallel\.(\w+)=(\d+)", line)) for line in str(error).splitlines()[1:]]
    assert options
    for option in options:
        assert make_grid(ParallelConfig(schedule=schedule, **keys | option), architecture, ranks).ranks == ranks


def sizes_of(schedule):
    return [len(stage) for stage in schedule.placement.stages]


def test_the_head_counts_towards_its_stage():
    # This head costs as much as 4.3 blocks.
    assert sizes_of(scheduled(LLAMA_1B, pipeline=2)[0]) == [1 + 10, 6 + 1]
    assert sizes_of(scheduled(LLAMA_1B, pipeline=4)[0]) == [1 + 5, 5, 5, 1 + 1]


def test_frozen_blocks_count_for_less():
    frozen = ("model.embed_tokens", *(f"model.layers.{layer}" for layer in range(6)))
    schedule, _ = scheduled(changed(TINY, num_hidden_layers=12, vocab_size=8), pipeline=2, freeze=frozen)
    assert sizes_of(schedule) == [1 + 8, 4 + 1]


@pytest.mark.parametrize(
    ("keys", "weights", "gradients"),
    [
        ({"zero": 1}, [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5]),
        ({"zero": 2}, [0, 1, 2, 3, 4, 5], [0, 1, 2, 1, 2, 0]),
        ({"zero": 3}, [0, 1, 2, 3, 1, 0], [0, 1, 2, 1, 2, 0]),
        ({"zero": 3, "data": 1}, [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5]),
        ({"architecture": changed(TINY, tie_word_embeddings=True)}, [0, 1, 2, 3, 1], [0, 1, 2, 1, 2]),
        ({"lora": LoraConfig(layers=(0, 2))}, [0, 1, 2, 3, 1, 0], [0, 1]),
    ],
)
def test_the_zero_stage_is_the_number_of_slots(keys, weights, gradients):
    (holding,) = scheduled(**keys)[0].placement.holdings
    assert (list(holding.weight_slots.values()), list(holding.gradient_slots.values())) == (weights, gradients)


def test_a_tied_table_lives_at_both_ends_of_a_pipeline():
    holdings = scheduled(changed(TINY, tie_word_embeddings=True), pipeline=3)[0].placement.holdings
    assert [0 in holding.gradient_slots for holding in holdings] == [True, False, True]


def test_recomputed_layers_are_spread_over_the_ranks():
    placement = scheduled(LLAMA_70B, pipeline=4, stages_per_rank=2, recompute=10)[0].placement
    assert [len(placement.recomputed & set(holding.units)) for holding in placement.holdings] == [3, 3, 2, 2]
    with pytest.raises(ConfigError, match="only 4 layers"):
        scheduled(recompute=5)
