from dataclasses import astuple, replace
from itertools import pairwise

import pytest

from broadloom.plan.estimate.costs import Collective, Computation, Costs, OwnerCosts, UnitCosts, job_costs
from broadloom.plan.estimate.hardware import HARDWARE
from broadloom.plan.estimate.simulator import simulate
from broadloom.plan.estimate.timeline import make_timeline
from broadloom.plan.estimate.timing import time_step
from broadloom.spec.cost import Part
from tests.plan.jobs import LLAMA_8B, LLAMA_70B, MIXTURE, TINY, changed, job_of, scheduled

H100 = HARDWARE["h100"]


def unit_time(layers, micro_batches, gather=0.0, reduce=0.0, host=0.0, transfer=0.0, crossing=0.0, **keys):
    """A block's forward, input gradient and weight gradient take a second each. The other units take none."""
    schedule, units = scheduled(changed(TINY, num_hidden_layers=layers, vocab_size=1), micro_batches, **keys)
    second, free = Computation(1.0, host=host), UnitCosts(Computation())
    table = (free, *[UnitCosts(second, second, second)] * layers, free)
    owners = (OwnerCosts(), *[OwnerCosts(Collective(gather), reduce=Collective(reduce))] * layers, OwnerCosts())
    costs = Costs((table,) * micro_batches, owners, (Computation(),) * len(schedule.actions), transfer)
    return simulate(schedule, units, replace(costs, crossings=(0.0, *[crossing] * layers, 0.0)))


@pytest.mark.parametrize(
    ("schedule", "loops"), [("gpipe", 1), ("1f1b", 1), ("depth_first", 3), ("breadth_first", 1), ("breadth_first", 3)]
)
def test_the_bubble_is_the_textbook_one(schedule, loops):
    keys = {"pipeline": 4, "stages_per_rank": loops, "schedule": schedule, "defer_weight_gradients": False}
    timing = unit_time(12, 8, **keys)
    assert timing.compute == 8 * 9
    assert timing.bubble / timing.compute == pytest.approx((4 - 1) / (loops * 8))


@pytest.mark.parametrize(("schedule", "loops"), [("1f1b", 1), ("breadth_first", 1), ("breadth_first", 3)])
def test_deferred_weight_gradients_leave_a_third_of_the_bubble(schedule, loops):
    timing = unit_time(12, 8, pipeline=4, stages_per_rank=loops, schedule=schedule)
    assert timing.bubble / timing.compute == pytest.approx((4 - 1) / (loops * 8) / 3)


def test_only_the_first_gather_and_the_last_reduce_are_exposed_on_a_quick_link():
    assert unit_time(8, 1, gather=0.5, reduce=1.0).exposed_communication == pytest.approx(0.5 + 1.0)


@pytest.mark.parametrize(("crossing", "unhidden"), [(0.5, 0.5), (3.0, 8 * 3 - 7)])
def test_the_first_forward_pass_follows_an_offloaded_update_block_by_block(crossing, unhidden):
    timing = unit_time(8, 2, crossing=crossing, data=1)
    assert (timing.update, timing.seconds) == (unhidden, 2 * 8 * 3 + unhidden)


def test_a_slow_link_bounds_the_step_until_a_wave_shares_its_work():
    narrow, wide = (unit_time(8, 4, gather=3.0, reduce=3.0, breadth=breadth) for breadth in (1, 4))
    assert narrow.seconds >= 4 * (8 + 5 + 5) * 3
    assert wide.seconds == pytest.approx(4 * 8 * 3 + 3 + 3)


def test_transfers_hide_behind_compute_once_the_pipeline_is_full():
    quick, slow = (unit_time(8, 8, data=1, pipeline=2, schedule="gpipe", transfer=time) for time in (0.0, 0.5))
    assert slow.seconds == pytest.approx(quick.seconds + 2 * 0.5)


def split_time(breadth, host=0.0):
    """Two micro-batches through four blocks. Each pass of a part but the sum, and each all-to-all, is a second."""
    schedule, units = scheduled(changed(TINY, **MIXTURE), 2, expert=2, breadth=breadth)
    free, forward, second = UnitCosts(Computation()), Computation(1.0, host=host), Computation(1.0)
    parts = dict.fromkeys((Part.ROUTING, Part.EXPERTS), UnitCosts(forward, second, second)) | {Part.SUM: free}
    table = (free, *[UnitCosts(Computation(), parts=parts, all_to_all=Collective(1.0))] * 4, free)
    return simulate(schedule, units, Costs((table,) * 2, (OwnerCosts(),) * 6, (Computation(),), one_link=True))


def test_all_to_alls_hide_behind_weight_gradients_and_in_a_wave_behind_the_other_micro_batch():
    alone, wave = split_time(breadth=1), split_time(breadth=2)
    assert alone.compute == wave.compute == 2 * 4 * 6
    assert alone.exposed_communication == 2 * (4 * 2 + 1)  # the forward pass's, and the first of the backward pass
    assert wave.exposed_communication <= 2


def test_a_host_that_waits_for_counts_gains_no_lead_in_the_backward_pass():
    timing = split_time(breadth=1, host=3.0)
    assert timing.host_bound > 0 and timing.seconds > 2 * 4 * 2 * 3.0 + 4 * 4
    assert sum(astuple(timing)[1:-1]) == pytest.approx(timing.seconds)


def test_a_slow_host_bounds_the_step():
    timing = unit_time(4, 2, data=1, host=1.5)
    assert (timing.seconds, timing.host_bound) == (1.5 * 24, 12)


@pytest.mark.parametrize(
    "parallel",
    [
        "{}",
        "{zero: 1, breadth: 2}",
        "{pipeline: 2, schedule: 1f1b}",
        "{pipeline: 4, stages_per_rank: 2}",
        "{pipeline: 2, stages_per_rank: 4, breadth: 3}",
    ],
)
def test_a_long_step_is_extrapolated_to_half_a_percent(parallel):
    job = job_of(changed(LLAMA_8B, num_hidden_layers=8), f"parallel={parallel}", "training.batch_size=100", ranks=4)
    whole = simulate(job.schedule, job.units, job_costs(job, H100))
    assert job.periods >= 8
    assert time_step(job, H100).seconds == pytest.approx(whole.seconds, rel=5e-3)
    assert sum(astuple(whole)[1:-1]) == pytest.approx(whole.seconds)


def test_a_ring_between_nodes_uses_an_adapter_for_each_of_its_ranks_there():
    rates = [H100.link(ranks, stride).ring_rate / 1e9 for ranks, stride in [(8, 1), (64, 1), (16, 4), (8, 8)]]
    assert rates == [350, 350, 90, 45]


def test_a_timeline_has_all_the_work_and_no_overlap_on_a_stream():
    job = job_of(LLAMA_70B, "parallel={tensor: 8, pipeline: 4, stages_per_rank: 2}", ranks=64)
    bars = make_timeline(job, H100).bars
    assert sum(len(bar.units) for bar in bars if bar.kind == "forward") == 82 * 4
    for first, second in pairwise(bar for bar in bars if bar.stream != "transfers"):
        assert (first.rank, first.stream) != (second.rank, second.stream) or first.end <= second.start
