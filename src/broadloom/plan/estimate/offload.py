"""How much offloaded optimizer state crosses the bus during the backward pass, and how long the rest takes."""

from broadloom.plan.estimate.costs import crossing_seconds, unit_costs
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


def crossings(job: Job, hardware: Hardware) -> tuple[float, ...]:
    """Seconds for each owner. They cross in turn, and the next forward pass follows them."""
    if not job.training or not job.config.optimizer.offload or job.update_cost().flops:
        return ()
    early, owners = early_moments(job, hardware), range(len(job.units))
    return tuple(crossing_seconds(job, hardware, job.shard_size(owner), early.get(owner, 0)) for owner in owners)
