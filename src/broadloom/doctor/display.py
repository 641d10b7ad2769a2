"""The findings, for people."""

from collections.abc import Iterator

from broadloom.doctor.examination import RATES, Findings

_JOB = {
    "disk_gbs": ("the disk, written and synced", "GB/s"),
    "latency_us": ("a small all-reduce", "µs"),
    "all_gather_gbs": ("an all-gather", "GB/s"),
    "reduce_scatter_gbs": ("a reduce-scatter", "GB/s"),
}


def describe(findings: Findings) -> Iterator[str]:
    ranks, first = findings.ranks, findings.ranks[0]
    nodes = len({rank.node for rank in ranks})
    yield f"{len(ranks)} x {first.device} with {first.memory_gib:.1f} GiB" + f", on {nodes} nodes" * (nodes > 1)
    yield from (_row(name, choice) for name, choice in first.kernels.items())
    if first.verdicts:
        yield "\nEach kernel's largest error against its fp32 reference"
        yield from (_row(it.name, "WRONG" if it.error is None else f"{it.error:.1e}") for it in first.verdicts)
    yield "\nEach rank"
    for name, usual in findings.usual.items():
        (label, unit), rates = RATES[name], [rank.rates[name] for rank in ranks if name in rank.rates]
        yield _row(label, f"{usual:.4g} {unit}" + f" ({min(rates):.4g} to {max(rates):.4g})" * (len(rates) > 1))
    yield "\nThe whole job"
    yield from (_row(_JOB[name][0], f"{value:.4g} {_JOB[name][1]}") for name, value in findings.job.items())
    yield ""
    yield from findings.checked
    if not findings.problems:
        yield "Nothing is wrong."


def _row(label: str, value: str) -> str:
    return f"  {label:30}{value}"
