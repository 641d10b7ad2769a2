"""Forecasts and timelines for the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, fields

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from broadloom.plan.estimate.hardware import GIB, Hardware
from broadloom.plan.estimate.memory import Memory
from broadloom.plan.estimate.timeline import Bar, Timeline
from broadloom.plan.forecast import Forecast, Site
from broadloom.plan.schedule.actions import Kind

# Each kind's letter and its two shades. Odd micro-batches take the small letter and the second shade.
_MARKS = {
    Kind.FORWARD.value: ("F", "blue", "bright_blue"),
    Kind.BACKWARD.value: ("B", "green", "bright_green"),
    Kind.WEIGHT_GRADIENT.value: ("W", "yellow", "bright_yellow"),
    Kind.GATHER.value: ("G", "cyan", "cyan"),
    Kind.REDUCE.value: ("R", "magenta", "magenta"),
    Kind.DISPATCH.value: ("D", "red", "bright_red"),
    Kind.COMBINE.value: ("C", "red", "bright_red"),
}
_LANES = {"sharding": "  link", "experts": " tokens"}


def describe_forecast(forecast: Forecast, hardware: Hardware, site: Site) -> Iterator[RenderableType]:
    grid, step = forecast.grid, forecast.step
    splits = f"{grid.pipeline} pipeline x {grid.data} data x {grid.context} context x {grid.tensor} tensor"
    rows = "rows like the data's" if forecast.sample else "full rows"
    yield Text(f"{grid.ranks:,} x {hardware.name}: {splits}. Simulated, for {rows}.", style="bold")
    yield Text(
        " ".join(f"{key}={_spelt(value)}" for key, value in forecast.settings.items() if _matters(key, forecast))
    )
    yield _memory_table(forecast.memory)
    if forecast.estimated:
        yield Text("This model runs on transformers' layers, so its activations and its speed are only an estimate.")
    room = f"{forecast.peak_memory / GIB:.1f} GiB of the {forecast.usable_memory / GIB:.1f} that a job can use"
    yield (
        Text(f"It fits: {room}.") if forecast.fits else Text(f"It doesn't fit: {room}. {forecast.advice}", style="red")
    )
    if forecast.host_memory:
        yield Text(f"Each rank also pins {forecast.host_memory / GIB:.1f} GiB of host memory.")
    if forecast.sampling_memory:
        yield Text(
            f"Sampling takes turns with the activations. Decoding all samples at once needs up to "
            f"{forecast.sampling_memory / GIB:.1f} GiB, and with less room fewer run at a time. "
            "The times below are of one update in which each sample fills a row, and leave the sampling out."
        )

    speed = f"{forecast.tokens_per_s:,.0f} tokens/s, {forecast.tokens_per_s / grid.ranks:,.0f} a GPU"
    yield Text(f"\nA step takes {_duration(step.seconds)}: {speed}, MFU {forecast.mfu:.1%}.", style="bold")
    parts = {
        "compute": step.compute,
        "optimizer": step.update,
        "exposed communication": step.exposed_communication,
        "bubble": step.bubble,
        "waiting for the host": step.host_bound,
    }
    yield Text(", ".join(f"{name} {max(0.0, seconds) / step.seconds:.1%}" for name, seconds in parts.items()))
    yield _bill_table(forecast)
    yield Text(_assumptions(hardware, site), style="dim")


def describe_search(forecasts: Sequence[Forecast]) -> Iterator[RenderableType]:
    axes = ["tensor", "context", *["expert"] * any(forecast.grid.expert > 1 for forecast in forecasts)]
    table = _table(*axes, "pipeline", "data", "schedule", "ZeRO", "rows", "recompute", "GiB", "step", "MFU")
    for forecast in forecasts:
        grid, settings = forecast.grid, {key.partition(".")[2]: value for key, value in forecast.settings.items()}
        pipeline = f"{grid.pipeline} x {settings['stages_per_rank']}" if grid.pipeline > 1 else 1
        schedule = settings["schedule"].removesuffix("_first") if grid.pipeline > 1 else "-"
        zero = f"{settings['zero']}/{grid.shards}" if grid.replicas > 1 else settings["zero"]
        sizes = (getattr(grid, axis) for axis in axes)
        cells = (*sizes, pipeline, grid.data, schedule, zero, settings["micro_batch_size"])
        recompute = f"{settings['recompute_layers']}{' + cheap' * settings['recompute_activations']}"
        outcome = (f"{forecast.peak_memory / GIB:.1f}", _duration(forecast.step.seconds), f"{forecast.mfu:.1%}")
        table.add_row(*map(str, (*cells, recompute, *outcome)))
    yield table


def config_lines(forecast: Forecast) -> str:
    """YAML to merge into the config."""
    sections: defaultdict[str, list[str]] = defaultdict(list)
    for dotted, value in forecast.settings.items():
        section, _, key = dotted.partition(".")
        sections[section].append(f"  {key}: {_spelt(value)}")
    return "\n".join(line for section, lines in sections.items() for line in (f"{section}:", *lines))


def draw_timeline(timeline: Timeline, width: int) -> Iterator[RenderableType]:
    """A line for each pipeline rank's computation, and under it one for its gathers and reduces, and its tokens."""
    lanes: defaultdict[tuple[int, str], list[Bar]] = defaultdict(list)
    for bar in timeline.bars:
        if bar.stream != "transfers":
            lanes[bar.rank, bar.stream].append(bar)
    batches = "1 micro-batch" if timeline.micro_batches == 1 else f"{timeline.micro_batches} micro-batches"
    yield Text(f"\nThe schedule for {batches}, {_duration(timeline.seconds)} across:", style="bold")
    for (rank, stream), bars in lanes.items():
        yield Text(f"{_LANES.get(stream, f'rank {rank}'):8}") + _draw_lane(bars, timeline.seconds, max(20, width - 8))
    drawn = {bar.kind for bar in timeline.bars}
    legend = ", ".join(f"{letter} {kind}" for kind, (letter, _, _) in _MARKS.items() if kind in drawn)
    yield Text(f"{legend}. Odd micro-batches are in small letters.", style="dim")


def _draw_lane(bars: list[Bar], seconds: float, cells: int) -> Text:
    """Each cell shows what goes on at its middle."""
    line, remaining = Text(no_wrap=True), iter(bars)
    bar = next(remaining, None)
    for cell in range(cells):
        moment = (cell + 0.5) * seconds / cells
        while bar and bar.end <= moment:
            bar = next(remaining, None)
        if bar is None or bar.start > moment:
            line.append(".", "dim")
        else:
            (letter, *shades), odd = _MARKS[bar.kind], (bar.micro_batch or 0) % 2
            line.append(letter.lower() if odd else letter, f"black on {shades[odd]}")
    return line


def _matters(key: str, forecast: Forecast) -> bool:
    """The grid's own keys are in the heading, and some others have nothing to act on."""
    grid = forecast.grid
    acts = {"stages_per_rank": grid.pipeline > 1, "schedule": grid.pipeline > 1, "zero": grid.shards > 1}
    acts |= dict.fromkeys(("tensor", "context", "pipeline"), False) | {"expert": grid.expert > 1}
    return forecast.settings[key] not in (None, False) and acts.get(key.partition(".")[2], True)


def _spelt(value: object) -> str:
    return "null" if value is None else str(value).lower()


def _table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), pad_edge=False)
    for column in columns:
        table.add_column(column, justify="right", overflow="fold")
    return table


def _memory_table(ranks: Sequence[Memory]) -> Table:
    shown = [field.name for field in fields(Memory) if field.name != "teacher" or ranks[0].teacher]
    table = _table("GiB", *shown, "total")
    for rank, memory in enumerate(ranks):
        table.add_row(f"rank {rank}", *(f"{getattr(memory, name) / GIB:.2f}" for name in (*shown, "total")))
    return table


def _bill_table(forecast: Forecast) -> Table:
    table = _table("", "tokens", "time", "GPU-hours", "dollars", "kWh", "kg CO2")
    for name, bill in (("the run", forecast.run), ("a billion tokens", forecast.billion_tokens)):
        if bill:
            amounts = (f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}" for amount in astuple(bill)[2:])
            table.add_row(name, f"{bill.tokens:,}", _duration(bill.hours * 3600), *amounts)
    return table


def _assumptions(hardware: Hardware, site: Site) -> str:
    kernels = {
        "measured": "were measured on this GPU",
        "scaled": "are scaled from the H100's, not measured",
        "doctor": "are scaled from the H100's by doctor's measurements, which also give the links that it had",
    }[hardware.kernels]
    links = (
        f"{hardware.node_link_gbs:g} GB/s inside a node of {hardware.node_size}, {hardware.network_gbs:g} between nodes"
    )
    rates = (
        f"${hardware.price:g} a GPU-hour, {hardware.watts:g} W x {site.overhead:g}, {site.co2_per_kwh:g} kg CO2 a kWh"
    )
    return f"Kernel times {kernels}. Assumed: {links}; {rates}. See --help to change them."


def _duration(seconds: float) -> str:
    for unit, size, least in (("days", 86400, 2), ("h", 3600, 1), ("min", 60, 2), ("s", 1, 1)):
        if seconds >= size * least:
            return f"{seconds / size:,.3g} {unit}" if seconds < 1000 * size else f"{seconds / size:,.0f} {unit}"
    return f"{seconds * 1000:.3g} ms"
