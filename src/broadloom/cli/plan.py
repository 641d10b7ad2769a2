"""`broadloom plan`."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from broadloom.cli.arguments import AsJson, ConfigFile, Overrides, print_json
from broadloom.errors import BroadloomError

if TYPE_CHECKING:
    from broadloom.plan.forecast import Forecast
    from broadloom.plan.job import Job

_FORMAT_VERSION = 1
_SAMPLE_TOKENS = 2**21


def _positive(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value > 0):
        raise typer.BadParameter("give a number above zero.")
    return value


def _not_negative(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value >= 0):
        raise typer.BadParameter("give zero or a number above it.")
    return value


def _figure(text: str) -> Any:
    return typer.Option(help=text, callback=_positive, rich_help_panel="Your own hardware, in place of --gpu's figures")


def _rate(text: str) -> Any:
    return typer.Option(help=text, callback=_not_negative, rich_help_panel="Your own rates")


def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    ranks: Annotated[int, typer.Option(min=1, max=2**20, help="GPUs in the job.")] = 1,
    gpu: Annotated[
        str | None, typer.Option(help="h100, h200, a100, or a card such as rtx4090. By default h100.")
    ] = None,
    measured: Annotated[Path | None, typer.Option(help="What `doctor --json` printed, in place of --gpu.")] = None,
    search: Annotated[bool, typer.Option("--search", help="Rank the layouts that fit, and show the best.")] = False,
    read_data: Annotated[
        bool, typer.Option("--read-data", help="Prepare the data, and plan for its documents, targets and padding.")
    ] = False,
    as_json: AsJson = False,
    memory_gib: Annotated[float | None, _figure("A GPU's memory.")] = None,
    peak_tflops: Annotated[float | None, _figure("Its dense bf16 peak.")] = None,
    memory_gbs: Annotated[float | None, _figure("Its memory bandwidth.")] = None,
    node_size: Annotated[int | None, _figure("GPUs in a node.")] = None,
    node_link_gbs: Annotated[float | None, _figure("GB/s into one GPU from the others of its node.")] = None,
    network_gbs: Annotated[float | None, _figure("GB/s into one GPU from other nodes.")] = None,
    host_speed: Annotated[
        float | None, _figure("How many times as fast as the measured host yours runs Python.")
    ] = None,
    price: Annotated[float | None, _rate("Dollars for a GPU-hour.")] = None,
    watts: Annotated[float | None, _rate("A GPU's power.")] = None,
    overhead: Annotated[float, _rate("The whole site's power over that of its GPUs.")] = 1.5,
    co2_per_kwh: Annotated[float, _rate("Kilograms of CO2 for a kWh.")] = 0.4,
) -> None:
    """Predict a run's memory, speed and cost, with no GPU."""
    from rich.console import Console, Group

    from broadloom.config import open_config
    from broadloom.model.opening import open_architecture, open_teacher
    from broadloom.plan import display
    from broadloom.plan.choice import configured
    from broadloom.plan.estimate.hardware import named_hardware, with_figures
    from broadloom.plan.estimate.measured import measured_hardware
    from broadloom.plan.estimate.timeline import make_timeline
    from broadloom.plan.forecast import Site, best_jobs, forecast, open_job
    from broadloom.text import load_tokenizer

    own = {"memory_gib": memory_gib, "peak_tflops": peak_tflops, "memory_gbs": memory_gbs, "node_size": node_size}
    own |= {"node_link_gbs": node_link_gbs, "network_gbs": network_gbs, "host_speed": host_speed}
    own |= {"price": price, "watts": watts}
    if gpu and measured:
        raise typer.BadParameter("give --gpu or --measured, not both.")
    hardware = measured_hardware(measured) if measured else named_hardware(gpu or "h100")
    hardware = with_figures(hardware, {name: value for name, value in own.items() if value is not None})
    site = Site(overhead, co2_per_kwh)
    with open_config(config, overrides or ()) as settings:
        architecture = open_architecture(settings.model, load_tokenizer(settings.model).vocab_size)
        job = open_job(settings, architecture, ranks, hardware, open_teacher(settings, architecture))
        job, steps = _with_data(job) if read_data else (job, settings.training.steps)
        jobs = best_jobs(job, hardware) if search else [configured(job, hardware)]
        forecasts = [forecast(job, hardware, site, steps) for job in jobs]
    timeline = make_timeline(jobs[0], hardware)

    if as_json:
        result = {"format_version": _FORMAT_VERSION, "hardware": asdict(hardware), "site": asdict(site)}
        result |= _record(forecasts[0]) | {"timeline": asdict(timeline)}
        print_json(result | {"layouts": [_record(one) for one in forecasts]} if search else result)
        return
    console = Console(highlight=False)
    if search:
        console.print(Group(*display.describe_search(forecasts)))
    console.print(Group(*display.describe_forecast(forecasts[0], hardware, site)))
    console.print(Group(*display.draw_timeline(timeline, console.width)))
    if search:
        print(f"\n# The best layout, for your config:\n{display.config_lines(forecasts[0])}")


def _with_data(job: "Job") -> tuple["Job", int]:
    """The job with a sample of its rows, which come shuffled, and its number of steps."""
    from broadloom.data import prepare_data, show_progress
    from broadloom.text import load_tokenizer

    config = job.config
    if job.objective.samples:
        raise BroadloomError(f"{config.objective} samples its rows, so the data doesn't tell. Leave out --read-data.")
    with show_progress() as progress:
        data = prepare_data(config, load_tokenizer(config.model), progress)
    rows = data.train.read(0, min(data.train.length, -(-_SAMPLE_TOKENS // config.data.sequence_length)))
    return replace(job, sample=rows.contents()), data.steps(config.training.batch_size)


def _record(forecast: "Forecast") -> dict[str, Any]:
    record = asdict(forecast)
    del record["step"]["spans"]
    return record | {"sample": forecast.sample and forecast.sample._asdict()}
