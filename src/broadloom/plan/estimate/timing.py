"""The time of a job's step."""

from dataclasses import fields, replace
from operator import attrgetter

from broadloom.plan.estimate.costs import job_costs
from broadloom.plan.estimate.hardware import Hardware
from broadloom.plan.estimate.offload import crossings
from broadloom.plan.estimate.simulator import Span, Timing, simulate
from broadloom.plan.job import Job

_PARTS = tuple(field.name for field in fields(Timing) if field.name != "spans")
_parts = attrgetter(*_PARTS)


def time_step(job: Job, hardware: Hardware, only: int | None = None, record: bool = False) -> Timing:
    """With `only`, that pipeline rank runs alone, as in a rehearsal. With `record`, every action leaves its span."""
    if record:
        return _with_teacher(job, hardware, only, record)
    parts = job.extrapolate(lambda short: _parts(_with_teacher(short, hardware, only, record)))
    return Timing(**dict(zip(_PARTS, parts, strict=True)))  # type: ignore[arg-type]


def _with_teacher(job: Job, hardware: Hardware, only: int | None, record: bool) -> Timing:
    costs = replace(job_costs(job, hardware), crossings=crossings(job, hardware))
    own = simulate(job.schedule, job.units, costs, only, record)
    if job.teaching is None:
        return own
    first = _with_teacher(job.teaching, hardware, only, record)
    later = (Span(span.rank, span.action, span.start + first.seconds, span.end + first.seconds) for span in own.spans)
    total = Timing(*(getattr(first, part) + getattr(own, part) for part in _PARTS))
    return replace(total, spans=(*first.spans, *later))
