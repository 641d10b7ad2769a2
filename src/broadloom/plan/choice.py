"""Pick the micro-batch size and the recomputation that a config leaves open, and say what would fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from broadloom.config.schema import LoraConfig
from broadloom.errors import ConfigError
from broadloom.plan.estimate.costs import unit_costs
from broadloom.plan.estimate.hardware import GIB, Hardware
from broadloom.plan.estimate.memory import peak_memory, usable_bytes
from broadloom.plan.estimate.timing import time_step
from broadloom.plan.job import SLICE_TOKENS, Choice, Job, Model
from broadloom.plan.layout.feasibility import divisors, make_grid
from broadloom.plan.layout.grid import Grid
from broadloom.spec.layers import FeedForward
from broadloom.spec.quantization import check_blocks
from broadloom.spec.units import parameters_of

# Estimates this close are a tie, which the setting with less memory wins.
_TIE, _KEEPING_TIE = 1.01, 1.003
# Even a hidden gather slows the matmuls a little, but that alone isn't worth filling the memory.
_WORTH_KEEPING = 1.03
# A larger micro-batch gains nothing, and on a CPU it falls out of the caches.
_MOST_TOKENS, _MOST_CPU_TOKENS = 2**16, 2**12


class Recomputations(NamedTuple):
    """The values that may be tried, from least to most."""

    layers: Sequence[int]
    activations: Sequence[bool]

    @classmethod
    def possible(cls, job: Job) -> "Recomputations":
        """Inputs are only offloaded for recomputed blocks, so a config that asks for that needs one."""
        layers = range(bool(job.config.training.offload_inputs), job.architecture.layers + 1)
        return cls(layers, (False, True) if job.architecture.can_recompute_activations else (False,))


def configured(job: Job, hardware: Hardware) -> Job:
    """The job that `broadloom train` runs: on the config's layout, with what the config leaves open picked."""
    if job.slice_feed_forward and not any(job.architecture.find(FeedForward)):
        problem = "needs native layers with a dense feed-forward part, and this model has none. Remove this key."
        raise ConfigError("training.slice_feed_forward", problem)
    job = replace(job, grid=job_grid(job), hopper=hardware.hopper)
    if job.keep_gathered and job.parallel.zero < 3:
        raise ConfigError(
            "training.keep_gathered", "is for ZeRO-3, and lower stages keep every block. Remove this key."
        )
    return fastest_fit(job, hardware)


def job_grid(job: Job) -> Grid:
    """Refuses a layout that the model or its teacher can't take."""
    grid = make_grid(job.parallel, job.architecture, job.grid.ranks)
    if job.teacher:
        expert = grid.expert if job.teacher.architecture.has_experts else 1
        try:
            make_grid(job.parallel.model_copy(update={"expert": expert}), job.teacher.architecture, grid.ranks)
        except ConfigError as error:
            raise ConfigError("distill.teacher", str(error)) from None
    for parameter in parameters_of((*job.units, *(job.teacher.units if job.teacher else ()))):
        if parameter.quantized:
            check_blocks(parameter, grid.tensor)
    return grid


def fastest_fit(job: Job, hardware: Hardware) -> Job:
    """Varies only what the config leaves open. If nothing fits, the job that needs the least memory."""
    given, possible = job.config.training, Recomputations.possible(job)
    sizes = [job.micro_batch_size] if given.micro_batch_size else micro_batch_sizes(job, hardware)
    counts = possible.layers if given.recompute_layers is None else [job.recompute_layers]
    cheaply = possible.activations if given.recompute_activations is None else [job.recompute_activations]
    for thrifty in _for_long_rows(job, hardware, lambda key: getattr(given, key) is None, counts[-1] > 0):
        if found := _fastest(thrifty, hardware, sizes, Recomputations(counts, cheaply)):
            return keeping_blocks(found, hardware) if given.keep_gathered is None else found
    return replace(thrifty, micro_batch_size=sizes[0], recompute_layers=counts[-1], recompute_activations=cheaply[-1])


def _for_long_rows(job: Job, hardware: Hardware, is_open: Callable[[str], bool], recomputes: bool) -> Iterator[Job]:
    """The job, then with each further setting that costs it time, while that saves memory."""
    yield job
    if is_open("offload_inputs") and recomputes and hardware.name != "CPU":
        yield (job := replace(job, offload_inputs=True))
    if is_open("slice_feed_forward") and job.tokens(1) > SLICE_TOKENS and any(job.architecture.find(FeedForward)):
        yield replace(job, slice_feed_forward=True)


def keeping_blocks(job: Job, hardware: Hardware) -> Job:
    """The job with as many blocks kept gathered, in memory that it has to spare, as make its step shorter."""
    if job.grid.shards == 1 or job.parallel.zero < 3 or hardware.name == "CPU":
        return job

    @cache
    def seconds(count: int) -> float:
        return time_step(replace(job, keep_gathered=count), hardware).seconds

    counts = range(1, max(len(holding.units) for holding in job.placement.holdings))
    most = bisect_left(counts, True, key=lambda count: not fits(replace(job, keep_gathered=count), hardware))
    if not most or seconds(0) <= _WORTH_KEEPING * seconds(most):
        return job
    enough = bisect_left(range(most), True, key=lambda count: seconds(count) <= _KEEPING_TIE * seconds(most))
    return replace(job, keep_gathered=enough)


def micro_batch_sizes(job: Job, hardware: Hardware) -> list[int]:
    """Sizes that cut a rank's rows evenly or nearly so, from small to large."""
    most_tokens = (_MOST_CPU_TOKENS if hardware.name == "CPU" else _MOST_TOKENS) * job.grid.context
    counts = {*divisors(job.rows), *(2**power for power in range(job.rows.bit_length()))}
    sizes = sorted({-(-job.rows // count) for count in counts})
    return [size for size in sizes if size == 1 or size * job.config.data.sequence_length <= most_tokens]


def fits(job: Job, hardware: Hardware) -> bool:
    return peak_memory(job) <= usable_bytes(job, hardware)


def least_recomputation(job: Job, hardware: Hardware, allowed: Recomputations | None = None) -> Job | None:
    """The job with the cheapest recomputation that makes it fit."""
    counts, cheaply = allowed or Recomputations.possible(job)
    if fits(plain := replace(job, recompute_layers=counts[0], recompute_activations=cheaply[0]), hardware):
        return plain
    options = (_fewest_layers(replace(job, recompute_activations=on), hardware, counts) for on in cheaply)
    return min(filter(None, options), key=lambda option: _backward_seconds(option, hardware), default=None)


def _fewest_layers(job: Job, hardware: Hardware, counts: Sequence[int]) -> Job | None:
    def enough(count: int) -> bool:
        return fits(replace(job, recompute_layers=count), hardware)

    if not enough(counts[-1]):
        return None
    return replace(job, recompute_layers=counts[0 if enough(counts[0]) else bisect_left(counts, True, key=enough)])


def _backward_seconds(job: Job, hardware: Hardware) -> float:
    block = unit_costs(job, hardware)[-2]
    return job.architecture.layers * block.backward.seconds + job.recompute_layers * block.recomputation.seconds


def _fastest(job: Job, hardware: Hardware, sizes: list[int], allowed: Recomputations | None = None) -> Job | None:
    jobs: list[Job] = []
    for size in sizes:
        if not (found := least_recomputation(replace(job, micro_batch_size=size), hardware, allowed)):
            break
        jobs.append(found)
    if len(jobs) < 2:
        return next(iter(jobs), None)
    seconds = [time_step(job, hardware).seconds for job in jobs]
    return next(job for job, own in zip(jobs, seconds, strict=True) if own <= _TIE * min(seconds))


def out_of_memory_advice(job: Job, hardware: Hardware) -> str:
    """What to tell a user whose run has just failed with these settings."""
    needed, settings = peak_memory(job), " ".join(_settings(job.choice))
    facts = f"With {settings}, a rank needs about {needed / GIB:.1f} GiB of the {hardware.memory_gib:.1f} GiB."
    if fits(job, hardware):
        # The estimate has just been proved wrong, so aim well below it.
        facts += " That should fit: check whether another process is using the device."
        hardware = replace(hardware, memory_gib=hardware.memory_gib * 0.85 * needed / usable_bytes(job, hardware))
    return f"{facts} {remedies(job, hardware)}"


def remedies(job: Job, hardware: Hardware) -> str:
    """Names the mildest change with which a job fits, and nothing that it has already."""
    options = filter(None, (_fitting(job, keys, changed, hardware) for keys, changed in _savings(job)))
    if mildest := next(options, None):
        compact = _with(job, "optimizer", state="compact")
        if "optimizer.offload" in mildest and (other := _fitting(job, ["optimizer.state=compact"], compact, hardware)):
            return f"This would fit, {mildest}\nSo would 8-bit optimizer state, with no offload, {other}"
        return f"This would fit, {mildest}"
    return (
        "No micro-batch size or recomputation makes it fit. Use more ranks (`broadloom plan --search` finds a layout), "
        "a shorter data.sequence_length or a smaller model."
    )


def _fitting(job: Job, keys: list[str], changed: Job, hardware: Hardware) -> str | None:
    for thrifty in _for_long_rows(changed, hardware, lambda _: True, recomputes=True):
        if found := _fastest(thrifty, hardware, micro_batch_sizes(thrifty, hardware)):
            news = [key for key in _settings(found.choice) if key not in _settings(job.choice)]
            news += ["training.keep_gathered=0"] * bool(job.keep_gathered)
            return f"in about {peak_memory(found) / GIB:.1f} GiB: {' '.join([*keys, *news])}"
    return None


def _savings(job: Job) -> Iterator[tuple[list[str], Job]]:
    """The job, then with ever more of the settings that save memory. Those that change the result come last."""
    keys: list[str] = []
    job = replace(job, keep_gathered=0)
    yield keys, job
    in_waves = job.grid.pipeline == 1 or job.parallel.schedule != "1f1b"
    changes = {"breadth": job.grid.pipeline} if in_waves and job.wave > job.grid.pipeline else {}
    if job.grid.shards > 1 and job.parallel.zero < 3:
        changes["zero"] = 3
    for key, value in changes.items():
        keys = [*keys, f"parallel.{key}={value}"]
        job = replace(job, parallel=job.parallel.model_copy(update={key: value}))
        yield keys, job
    if not job.config.optimizer.offload:
        yield [*keys, "optimizer.offload=true"], _with(job, "optimizer", offload=True)
    if not job.config.model.lora and job.config.model.pretrained:
        keys, job = [*keys, "model.lora.rank=16"], _with(job, "model", lora=LoraConfig(rank=16))
        yield keys, job
    if job.config.model.lora and job.precision != "fp8" and not any(p.quantized for p in parameters_of(job.units)):
        with suppress(ConfigError):
            job_grid(quantized := _with(job, "model", quantize="nf4"))
            yield [*keys, "model.quantize=nf4"], quantized


def _with(job: Job, section: str, **values: object) -> Job:
    config = job.config.changed(section, **values)
    return replace(job, config=config, model=Model.of(job.architecture, config))


def _settings(choice: Choice) -> list[str]:
    said = {key: value for key, value in choice._asdict().items() if value is not False}
    return [f"training.{key}={str(value).lower()}" for key, value in said.items() if value or key != "keep_gathered"]
