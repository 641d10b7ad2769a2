"""How much offloaded optimizer state can cross the bus during the backward pass."""

from broadloom.plan.estimate.costs import unit_costs
from broadloom.plan.estimate.hardware import Hardware
from broadloom.plan.job import Job
from broadloom.spec.parameters import ALIGNMENT


def early_moments(job: Job, hardware: Hardware) -> dict[int, int]:
    """For each block, how many of a rank's first moments are fetched as soon as its gradient is final.

    They take no more memory than its activations did, so the peak stays as it is, and no longer than its backward pass.
    """
    if not job.optimizer.is_uniform:
        return {}
    costs, rows, counts = unit_costs(job, hardware), len(job.micro_batches[-1]), {}
    for unit in range(max(1, job.placement.first_trained), len(job.units) - 1):
        if unit not in job.placement.recomputed:
            seconds = (costs[unit].backward + costs[unit].weight_gradient).seconds
            size = min(job.cost(unit).kept, seconds * hardware.host_gbs * 1e9) * rows / len(job.micro_batches[0])
            counts[unit] = min(int(size) // 4 // ALIGNMENT * ALIGNMENT, job.layouts[unit].trained.shard_size)
    return counts
