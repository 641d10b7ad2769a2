"""`broadloom rehearse`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from broadloom.cli.arguments import AsJson, ConfigFile, Overrides, print_json

if TYPE_CHECKING:
    from broadloom.training.rehearsal import Rehearsal

_FORMAT_VERSION = 1
_GIB = 2**30


def rehearse(
    config: ConfigFile,
    ranks: Annotated[int, typer.Option(min=1, max=2**20, help="Ranks in the job.")],
    overrides: Overrides = None,
    rank: Annotated[int, typer.Option(min=0, help="The rank to run, counted from 0.")] = 0,
    link_gbs: Annotated[float, typer.Option(help="GB/s that the link carries for one rank.")] = 350.0,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time, with the link's delay and again without.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Really run one rank of a large job on this device, over an emulated link."""
    from broadloom.config import open_config

    with open_config(config, overrides or ()) as settings:
        from broadloom.training import rehearsal

        result = rehearsal.rehearse(settings, ranks, rank, link_gbs, steps)
    if as_json:
        print_json({"format_version": _FORMAT_VERSION} | asdict(result))
    else:
        print(_describe(result))


def _describe(result: "Rehearsal") -> str:
    exposed = result.exposed_communication_seconds
    lines = {
        "layout": ", ".join(f"{name} {size}" for name, size in result.grid.items()),
        "precision": result.precision,
        "micro-batch": f"{result.micro_batch_size} rows, with {result.recompute_layers} layers recomputed",
        "step time": f"{result.step_seconds * 1e3:,.1f} ms",
        "exposed communication": f"{exposed * 1e3:,.1f} ms ({exposed / result.step_seconds:.1%} of the step)",
        "link busy": f"{result.link_seconds * 1e3:,.1f} ms, for {result.link_bytes / 1e9:,.3g} GB",
        "job at this pace": f"{result.tokens_per_s:,.0f} tokens/s" + (f", MFU {result.mfu:.1%}" if result.mfu else ""),
        "peak memory": f"{result.memory_allocated / _GIB:.2f} GiB allocated",
    }
    if result.device != "cpu":
        lines["peak memory"] += f", {result.memory_reserved / _GIB:.2f} GiB reserved"
    if result.grid["pipeline"] > 1:
        lines["not counted"] = "waits for other pipeline ranks; `broadloom plan` simulates those"
    title = f"Rank {result.rank} of {result.ranks} on {result.device}, emulated link of {result.link_gbs:g} GB/s"
    return "\n".join([title, *(f"  {name:23}{text}" for name, text in lines.items())])
