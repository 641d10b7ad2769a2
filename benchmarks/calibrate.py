"""Time each unit of the real trainer on a GPU, and fit the planner's rates (`H100_RATES`) to them.

None of these shapes is among those of benchmarks.predictions, which checks the planner.
"""

import argparse
import gc
import json
import statistics
import time
from collections import defaultdict
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case, Figures, run_cases
from benchmarks.workloads import SHAPES
from broadloom.config import Config, load_config
from broadloom.plan.estimate.costs import H100_RATES, update_load
from broadloom.plan.job import Job
from broadloom.plan.layout.grid import Grid
from broadloom.spec.cost import Load, amounts
from broadloom.spec.huggingface import resolve_architecture

FP8 = "training.precision=fp8"
SPARSE = "model.sparse_attention={block: 64, local_blocks: 16, stride: 8}"
SHARDED = "parallel.shard_ranks=4", "training.batch_size=24"  # only for the time that the host spends on collectives
WINDOW = "model.architecture.model_type=mistral", "model.architecture.sliding_window=2048"

# Hidden size, intermediate size, heads, KV heads, head size and vocabulary. Then each run's row length, rows and keys.
GROUPS: dict[str, tuple[tuple[int, ...], list[tuple[Any, ...]]]] = {
    "small": ((768, 2048, 12, 4, 64, 32_000), [(1024, 2), (1024, 32), (8192, 2), (1024, 2, *SHARDED)]),
    "1.5b": ((1536, 8960, 12, 2, 128, 151_936), [(2048, 6), (16_384, 1)]),
    "4b": ((3072, 9216, 32, 8, 128, 32_000), [(2048, 1), (4096, 2, FP8), (16_384, 1, SPARSE), (8192, 1, *WINDOW)]),
    "13b": ((5120, 13_824, 40, 40, 128, 32_000), [(4096, 2), (2048, 2, FP8)]),
    "an eighth of 70b": ((8192, 3584, 8, 1, 128, 16_064), [(1024, 1), (4096, 1)]),
}
_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")


def config_of(group: str, number: int) -> Config:
    shape, runs = GROUPS[group]
    length, rows, *overrides = runs[number]
    layers = 1 if shape[0] * shape[1] > 5e7 else 2
    architecture = SHAPES["1b"] | dict(zip(_KEYS, shape, strict=True)) | {"num_hidden_layers": layers}
    config = {
        "output": "unused",
        "model": {"architecture": architecture},
        "data": {"train": "unused", "sequence_length": length},
        "training": {"steps": 1, "batch_size": 3 * rows, "micro_batch_size": rows, "recompute_layers": 0},
    }
    return load_config(config, [*overrides, "training.recompute_activations=false", "training.cuda_graph=false"])


def time_units(config: Config, seconds: float) -> dict[str, list[float]]:
    """Each part's median seconds on the device and on the host, in steps that keep the card busy for that long."""
    import torch

    from broadloom.training.rehearsal import rehearsal_trainer

    trainer, task = rehearsal_trainer(config, steps=1)
    runner, records = trainer.engine._runner, []

    def timed(name: str, work: Any, *arguments: Any) -> Any:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        began = time.perf_counter()
        result = work(*arguments)
        records.append((name, start, end, time.perf_counter() - began))
        end.record()
        return result

    def act(action: Any, *arguments: Any, original: Any = runner._act) -> None:
        return timed(f"{trainer.job.units[action.unit].kind} {action.kind}", original, action, *arguments)

    def update(*arguments: Any, start: Any = trainer.optimizer.step) -> None:
        start(*arguments)
        trainer.optimizer.finish()

    runner._act, trainer.optimizer.step = act, partial(timed, "update", update)
    trainer.gradients.squared_norm = partial(timed, "norm", trainer.gradients.squared_norm)
    for _ in range(2):
        began = time.perf_counter()
        trainer.step(task, 1, 1e-4)
        launched = time.perf_counter() - began
        torch.cuda.synchronize()
    # Where launching takes about as long as the kernels, the host gets a head start, or the events would time it.
    lead = int(2e9 * launched) if launched > 0.6 * (time.perf_counter() - began) else 0
    began, steps, marks = time.perf_counter(), [], []
    while not steps or time.perf_counter() < began + seconds:
        torch.cuda._sleep(lead)
        steps.append(len(records))
        trainer.step(task, 1, 1e-4)
        marks.append(torch.cuda.current_stream().record_event())
        marks[max(0, len(marks) - 2)].synchronize()
    torch.cuda.synchronize()
    samples = defaultdict(list)
    for name, start, end, host in records[steps[len(steps) // 2] :]:
        samples[name].append((start.elapsed_time(end) / 1e3, host))
    return {name: list(map(statistics.median, zip(*pairs, strict=True))) for name, pairs in samples.items()}


def time_group(group: str, seconds: float) -> Figures:
    import torch

    from broadloom.comm.link import emulated_link
    from broadloom.doctor.machine import host_passes

    figures = {"host_passes": host_passes(torch.device("cuda"))}
    for number in range(len(GROUPS[group][1])):
        config = config_of(group, number)
        try:
            with emulated_link(config.parallel.shard_ranks or 1):
                figures[str(number)] = time_units(config, seconds)
        except Exception as error:
            print(f"{group}, run {number} failed: {error!r}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    return figures


def loads_of(config: Config) -> dict[str, Load]:
    job = Job.of(config, resolve_architecture(config.model, None), Grid(), "bf16")
    embedding, block, head = (job.cost(unit) for unit in (0, 1, len(job.units) - 1))
    sizes = [layout.trained.size for layout in job.layouts]
    return {
        "embedding forward": embedding.forward,
        "embedding backward": embedding.backward,
        "block forward": block.forward,
        "block backward": block.backward + block.weight_gradient,
        "head forward": head.forward,
        # FP8 weights are cast as the next step starts, outside the part that is timed.
        "update": update_load(replace(job, precision="bf16"), sum(sizes), len(sizes)),
    }


def fit(results: dict[str, Figures]) -> None:
    """Least squares on the relative error, with no rate below zero. The embedding is too quick to matter.

    In dense blocks the matmuls' bytes grow with their FLOPs, so the fit can't tell the two apart, and keeps that rate.
    """
    rows, collectives, passes = [], [], [runs.pop("host_passes") for runs in results.values()]
    for group, runs in results.items():
        for number, times in runs.items():
            if "block gather" in times:
                collectives += [times["block gather"][1], times["block reduce"][1]]
                continue
            times = times | {"update": np.add(times["update"], times["norm"])}
            label = f"{group} {' '.join(map(str, GROUPS[group][1][int(number)]))}"[:44]
            rows += [(f"{label:45}{k}", v, *times[k]) for k, v in loads_of(config_of(group, int(number))).items()]
    fitted = [row for row in rows if "embedding" not in row[0]]
    matrix = np.array([np.divide(amounts(load), device) for _, load, device, _ in fitted])
    weights = np.sqrt([min(device, 5e-3) for _, _, device, _ in fitted])  # short parts weigh little in a step
    kept = np.array(amounts(Load(operand_bytes=H100_RATES.operand_bytes)), float)
    scales, used, wanted = matrix.max(axis=0), matrix.any(axis=0) & (kept == 0), weights * (1 - matrix @ kept)
    while True:
        rates = kept.copy()
        rates[used] = np.linalg.lstsq(weights[:, None] * matrix[:, used] / scales[used], wanted)[0] / scales[used]
        if rates.min() >= 0:
            break
        used[np.argmin(rates * scales)] = False
    for name, load, device, host in rows:
        error = load.seconds(Load(*rates)) / device - 1
        print(f"{name:65}{device * 1e3:8.3f} ms, fit {error:+6.1%}; host {host / load.launches * 1e6:5.1f} us a launch")
    print(*(f"{field.name}={rate:.3e}," for field, rate in zip(fields(Load), rates, strict=True)), sep="\n")
    for kind in ("block forward", "block backward", "head forward", "update"):
        each = statistics.median(host / load.launches for name, load, _, host in rows if name.endswith(kind))
        print(f"host seconds for a launch in {kind}: {each:.2e}")
    if collectives:
        print(f"host seconds for a collective: {statistics.mean(collectives):.2e}")
    print(f"H100_HOST_PASSES: {statistics.median(passes):.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="add the times to this JSON file")
    parser.add_argument("--fit", type=Path, help="measure nothing, and fit the times in this file")
    parser.add_argument("--seconds", type=float, default=0.9, help="for each run; default: %(default)s")
    given = parser.parse_args()
    cases = {name: Case(partial(time_group, name, given.seconds), partial(time_group, name, 0)) for name in GROUPS}
    fit(json.loads(given.fit.read_text()) if given.fit else run_cases(cases, given.output))


if __name__ == "__main__":
    main()
