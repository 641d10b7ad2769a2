import pytest

from broadloom.plan.estimate.hardware import HARDWARE
from broadloom.plan.estimate.offload import early_moments
from tests.plan.jobs import LLAMA_8B, job_of


@pytest.mark.parametrize(("length", "ranks"), [(512, 1), (8192, 1), (8192, 8)])
def test_early_moments_fit_where_the_activations_were(length, ranks):
    job = job_of(LLAMA_8B, "optimizer.offload=true", "training.recompute_layers=5", length=length, ranks=ranks)
    counts = early_moments(job, HARDWARE["h100"])
    assert counts.keys() == set(range(1, 33)) - job.placement.recomputed
    for unit, count in counts.items():
        assert 0 < count <= min(job.cost(unit).kept // 4, job.layouts[unit].trained.shard_size)
