from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broadloom.config.schema import LoraConfig
from broadloom.plan.check import OTHER_END, find_faults
from broadloom.plan.schedule.actions import ALL_TO_ALLS, Kind
from tests.plan.jobs import MIXTURE, TINY, changed, scheduled

SHARING = {"model_type": "glm4_moe", "n_routed_experts": 4, "num_experts_per_tok": 2, "first_k_dense_replace": 0}


@st.composite
def jobs(draw):
    pipeline = draw(st.integers(1, 5))
    name = draw(st.sampled_from(["breadth_first", "depth_first", "1f1b", "gpipe"]))
    loops = draw(st.integers(1, 4)) if name.endswith("first") else 1
    layers = max(1, pipeline * loops - 2 + draw(st.integers(0, 7)))
    frozen = [f"model.layers.{layer}" for layer in draw(st.sets(st.integers(0, layers - 1), max_size=layers))]
    data = draw(st.integers(1, 2))
    expert = draw(st.sampled_from([1, 1, data]))
    return {
        "architecture": changed(
            TINY,
            **draw(st.sampled_from([MIXTURE, SHARING])) if expert > 1 else {},
            num_hidden_layers=layers,
            tie_word_embeddings=draw(st.booleans()),
            vocab_size=draw(st.integers(8, 2000)),
        ),
        "micro_batches": draw(st.integers(1, 11)),
        "data": data,
        "expert": expert,
        "training": draw(st.sampled_from([True, True, True, False])),
        "recompute": draw(st.integers(0, layers)),
        "lora": draw(st.sampled_from([None, None, LoraConfig(layers=(layers - 1,))])),
        "freeze": (*frozen, *draw(st.sampled_from([(), ("model.embed_tokens",)]))),
        "zero": draw(st.integers(1, 3)),
        "pipeline": pipeline,
        "stages_per_rank": loops,
        "schedule": name,
        "breadth": draw(st.none() | st.integers(1, 8)),
        "defer_weight_gradients": draw(st.booleans()),
    }


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(jobs())
@pytest.mark.slow
def test_every_schedule_is_complete_free_of_deadlock_and_safe_in_its_slots(job):
    schedule, units = scheduled(**job)
    assert list(find_faults(schedule, units, sharded=job["data"] > 1)) == []
    assert [unit for stage in schedule.placement.stages for unit in stage] == list(range(len(units)))
    assert all(schedule.placement.stages)


def with_actions(schedule, rank, actions):
    return replace(schedule, actions=(*schedule.actions[:rank], tuple(actions), *schedule.actions[rank + 1 :]))


@pytest.fixture(scope="module")
def looped():
    return scheduled(changed(TINY, num_hidden_layers=7), micro_batches=2, pipeline=2, stages_per_rank=3)


@pytest.mark.parametrize("copies", [0, 2])
def test_the_checker_notices_any_action_dropped_or_doubled(looped, copies):
    schedule, units = looped
    assert {action.kind for action in schedule.actions[1]} == set(Kind) - {Kind.RECOMPUTE, *ALL_TO_ALLS}
    for rank, actions in enumerate(schedule.actions):
        for index, action in enumerate(actions):
            changed = with_actions(schedule, rank, [*actions[:index], *[action] * copies, *actions[index + 1 :]])
            assert any(find_faults(changed, units, sharded=True)), action


@pytest.mark.parametrize("copies", [0, 2])
def test_the_checker_notices_any_part_or_all_to_all_dropped_or_doubled(copies):
    schedule, units = scheduled(changed(TINY, **SHARING, num_hidden_layers=2), expert=2, recompute=1)
    (actions,) = schedule.actions
    assert {action.kind for action in actions} == set(Kind) - set(OTHER_END)
    for index, action in enumerate(actions):
        broken = with_actions(schedule, 0, [*actions[:index], *[action] * copies, *actions[index + 1 :]])
        assert any(find_faults(broken, units, sharded=True)), action


def test_the_checker_notices_any_two_transfers_swapped(looped):
    schedule, units = looped
    places = [index for index, action in enumerate(schedule.actions[0]) if action.kind in OTHER_END]
    for first, second in pairwise(places):
        actions = list(schedule.actions[0])
        actions[first], actions[second] = actions[second], actions[first]
        assert any("forever" in fault for fault in find_faults(with_actions(schedule, 0, actions), units, True))


@pytest.mark.parametrize(("slots", "fault"), [("weight_slots", "find its weights"), ("gradient_slots", "overwrites")])
def test_the_checker_notices_a_slot_that_is_still_live(looped, slots, fault):
    schedule, units = looped
    holdings = [replace(h, **{slots: dict.fromkeys(getattr(h, slots), 0)}) for h in schedule.placement.holdings]
    crowded = replace(schedule, placement=replace(schedule.placement, holdings=tuple(holdings)))
    assert any(fault in found for found in find_faults(crowded, units, sharded=True))


LETTERS = {Kind.GATHER: "G", Kind.CLAIM: "C", Kind.FORWARD: "F", Kind.BACKWARD: "B", Kind.REDUCE: "R"}


def test_zero_3_prefetches_and_gathers_ahead_of_the_reduce():
    schedule, _ = scheduled(recompute=4)
    text = " ".join(f"{LETTERS[action.kind]}{action.unit}" for action in schedule.actions[0])
    forward = "G0 G1 F0 G2 G3 F1 G4 G5 F2 F3 F4 C5 F5 R5"
    assert text == f"{forward} C4 B4 G1 R4 C3 B3 R3 C2 B2 R2 C1 B1 R1 C0 B0 R0"


@pytest.mark.parametrize(
    ("keys", "gathers", "reduces"),
    [
        ({"zero": 1}, 1, 1),
        ({"zero": 2}, 1, 6),
        ({"zero": 2, "breadth": 4}, 1, 2),
        ({"zero": 3}, 12, 6),
        ({"zero": 3, "breadth": 6}, 2, 1),
        ({"zero": 3, "data": 1}, 0, 1),
        ({"zero": 3, "pipeline": 2, "stages_per_rank": 5}, 2, 1),
    ],
)
def test_a_wave_shares_one_gather_and_one_reduce(keys, gathers, reduces):
    schedule, _ = scheduled(changed(TINY, num_hidden_layers=18), micro_batches=6, **keys)
    counts = Counter(action.kind for actions in schedule.actions for action in actions if action.unit == 9)
    assert (counts[Kind.GATHER], counts[Kind.CLAIM], counts[Kind.REDUCE]) == (gathers, reduces, reduces)


def test_1f1b_has_the_textbook_order():
    schedule, _ = scheduled(micro_batches=5, data=1, pipeline=3, schedule="1f1b", defer_weight_gradients=False)
    own = [action for action in schedule.actions[0] if action.unit == 0 and action.micro_batch >= 0]
    assert " ".join(f"{LETTERS[action.kind]}{action.micro_batch}" for action in own) == "F0 F1 F2 B0 F3 B1 F4 B2 B3 B4"


def test_a_receive_is_posted_before_the_computation_that_hides_it():
    schedule, _ = scheduled(
        changed(TINY, num_hidden_layers=6, vocab_size=8), micro_batches=4, pipeline=3, training=False
    )
    order = [(action.kind, action.unit, action.micro_batch) for action in schedule.actions[1]]
    first = schedule.placement.stages[1].start
    for batch in range(1, 4):
        assert order.index((Kind.RECEIVE_ACTIVATION, first, batch)) < order.index((Kind.FORWARD, first, batch - 1))


@pytest.mark.parametrize("pipeline", [1, 2])
def test_a_forward_only_schedule_leaves_the_head_in_its_slot(pipeline):
    schedule, units = scheduled(micro_batches=3, training=False, pipeline=pipeline, breadth=1)
    slots, head = schedule.placement.holdings[-1].weight_slots, len(units) - 1
    gathered = [a.unit for a in schedule.actions[-1] if a.kind is Kind.GATHER and slots[a.unit] == slots[head]]
    assert gathered[-1] == head
