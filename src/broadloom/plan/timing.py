"""The time of a job's step."""

from dataclasses import fields, replace

from broadloom.plan.costs import job_costs
from broadloom.plan.hardware import Hardware
from broadloom.plan.job import Job
from broadloom.plan.simulator import Span, Timing, simulate

_PARTS = tuple(field.name for field in fields(Timing) if field.name != "spans")


def time_step(job: Job, hardware: Hardware, only: int | None = None, record: bool = False) -> Timing:
    """Periods after the third are alike, so a long step is worked out from two short ones."""
    if record or job.periods < 8:
        return _with_teacher(job, hardware, only, record)
    three, four = (_with_teacher(job.shortened(periods), hardware, only, False) for periods in (3, 4))
    more = job.periods - 3
    return Timing(*(getattr(three, part) + more * (getattr(four, part) - getattr(three, part)) for part in _PARTS))


def _with_teacher(job: Job, hardware: Hardware, only: int | None, record: bool) -> Timing:
    own = simulate(job.schedule, job.model.units, job_costs(job, hardware), only, record)
    if job.teaching is None:
        return own
    first = _with_teacher(job.teaching, hardware, only, record)
    later = (Span(span.rank, span.action, span.start + first.seconds, span.end + first.seconds) for span in own.spans)
    total = Timing(*(getattr(first, part) + getattr(own, part) for part in _PARTS))
    return replace(total, spans=(*first.spans, *later))
