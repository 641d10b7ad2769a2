"""A simulated step as bars, for the terminal and for reports."""

from dataclasses import dataclass, replace
from typing import Literal

from broadloom.plan.estimate.hardware import Hardware
from broadloom.plan.estimate.timing import time_step
from broadloom.plan.job import Job
from broadloom.plan.schedule.actions import ALL_TO_ALLS, Kind

Stream = Literal["compute", "sharding", "experts", "transfers"]

_STREAMS: dict[Kind, Stream] = {
    Kind.GATHER: "sharding",
    Kind.REDUCE: "sharding",
    Kind.SEND_ACTIVATION: "transfers",
    Kind.SEND_GRADIENT: "transfers",
    **dict.fromkeys(ALL_TO_ALLS, "experts"),
}
_DRAWN_AS = {Kind.RECOMPUTE: Kind.BACKWARD, Kind.DISPATCH_GRADIENT: Kind.DISPATCH, Kind.COMBINE_GRADIENT: Kind.COMBINE}
_MOST_PERIODS = 3


@dataclass(frozen=True)
class Bar:
    """Actions of one kind that follow each other without a pause."""

    rank: int  # in the pipeline
    stream: Stream
    kind: str  # a value of `Kind`
    micro_batch: int | None
    units: tuple[int, ...]
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    seconds: float
    micro_batches: int  # a step of many waves is shown with only a few, since they are alike
    bars: tuple[Bar, ...]


def make_timeline(job: Job, hardware: Hardware) -> Timeline:
    job = job.shortened(_MOST_PERIODS)
    timing = time_step(job, hardware, record=True)
    lanes: dict[tuple[int, Stream], list[Bar]] = {}
    for rank, action, start, end in sorted(timing.spans, key=lambda span: span.start):
        stream, micro_batch = (
            _STREAMS.get(action.kind, "compute"),
            action.micro_batch if action.micro_batch >= 0 else None,
        )
        kind = _DRAWN_AS.get(action.kind, action.kind)
        bars = lanes.setdefault((rank, stream), [])
        if bars and (bars[-1].kind, bars[-1].micro_batch, bars[-1].end) == (kind.value, micro_batch, start):
            bars[-1] = replace(bars[-1], units=(*bars[-1].units, action.unit), end=end)
        else:
            bars.append(Bar(rank, stream, kind.value, micro_batch, (action.unit,), start, end))
    bars = [bar for lane in sorted(lanes) for bar in lanes[lane]]
    seconds = max(timing.seconds - timing.host_bound, *(bar.end for bar in bars))
    return Timeline(seconds, len(job.micro_batches), tuple(bars))
