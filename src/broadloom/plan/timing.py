"""The time of a job's step."""

from dataclasses import fields, replace

from broadloom.plan.costs import job_costs
from broadloom.plan.hardware import Hardware
from broadloom.plan.job import Job
from broadloom.plan.simulator import Span, Timing, simulate

_PARTS = tuple(field.name for field in fields(Timing) if field.name != "spans")


def time_step(job: Job, hardware: Hardware, only: int | None = None, record: bool = False) -> Timing:
    """Waves after the second are alike, so a long step is worked out from two short ones."""
    wave = job.breadth * job.micro_batch_size
    skipped = job.rows // wave - 2
    if record or skipped < 4:
        return _with_teacher(job, hardware, only, record)
    short, longer = (
        _with_teacher(replace(job, batch_size=(job.rows - waves * wave) * job.grid.data), hardware, only, False)
        for waves in (skipped, skipped - 1)
    )
    return Timing(*(getattr(short, part) + skipped * (getattr(longer, part) - getattr(short, part)) for part in _PARTS))


def _with_teacher(job: Job, hardware: Hardware, only: int | None, record: bool) -> Timing:
    own = simulate(job.schedule, job.model.units, job_costs(job, hardware), only, record)
    if job.teaching is None:
        return own
    first = _with_teacher(job.teaching, hardware, only, record)
    later = (Span(span.rank, span.action, span.start + first.seconds, span.end + first.seconds) for span in own.spans)
    total = Timing(*(getattr(first, part) + getattr(own, part) for part in _PARTS))
    return replace(total, spans=(*first.spans, *later))
