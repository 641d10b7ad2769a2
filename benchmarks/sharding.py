"""Our engine, `shard()` and `fully_shard()` against FSDP1 and FSDP2: one rank of a large job, on an emulated link.

    python -m benchmarks.sharding --workloads 8b 70b --profile

Every system is tried at each of its prefetch settings on the first workload, and keeps the fastest for the others.
Without a search it takes the setting that was fastest on an H100. Speeds are one rank's, with one row a step.
"""

import argparse
import gc
import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.cases import Case, Figures, print_ratios, run_cases
from benchmarks.sharding_systems import SETTINGS, Job, Step, compile_loss
from benchmarks.workloads import SHAPES
from broadloom.comm.link import LABEL, emulated_link
from broadloom.training.rehearsal import median_seconds

GIB = 2**30
MODES = ("", "-compiled")
CASES = ["engine", *(system + mode for mode in MODES for system in ("shard", "fully_shard", "fsdp1", "fsdp2"))]
COPIES = ("aten::copy_", "aten::_foreach_copy_", "aten::cat", "aten::_chunk_cat", "aten::split_with_sizes_copy")


@dataclass(frozen=True)
class Workload:
    shape: str
    ranks: int
    tokens: int = 2048
    reduce: str = "bf16"
    link_gbs: float = 350.0
    steps: int = 3
    main: bool = False  # the one on which settings are searched, and exposed time and copies measured
    recomputed: tuple[int, int] = (0, 0)  # layers, for the eager model and for the leaner compiled one and engine

    def job(self, case: str) -> Job:
        compiled = case.endswith("-compiled")
        recomputed = self.recomputed[compiled or case == "engine"]
        return Job(SHAPES[self.shape], self.ranks, self.tokens, recomputed, self.reduce, compiled)


WORKLOADS = {
    "8b": Workload("8b", 64, steps=8, main=True),
    "8b-fp32-reduce": Workload("8b", 64, reduce="fp32"),
    "8b-50gbs": Workload("8b", 64, link_gbs=50.0, steps=2),
    "8b-8192": Workload("8b", 64, tokens=8192, steps=2, recomputed=(8, 0)),
    "34b": Workload("34b", 256, steps=2),
    "70b": Workload("70b", 256, steps=2, recomputed=(40, 16)),
    "tiny": Workload("tiny", 4, tokens=64, steps=2, main=True, recomputed=(1, 1)),  # tries the benchmark on a CPU
}


def warm_up(case: str, names: list[str]) -> None:
    """One step of two layers compiles what a workload needs, in little memory."""
    torch._dynamo.config.recompile_limit = 64
    build = next(iter(SETTINGS[case.removesuffix("-compiled")].values()))
    needs_compiling = case == "engine" or case.endswith("-compiled")
    workloads = {(WORKLOADS[name].shape, WORKLOADS[name].tokens): WORKLOADS[name] for name in names}
    for workload in workloads.values() if needs_compiling else [WORKLOADS["tiny"]]:
        job = workload.job(case)
        with emulated_link(job.ranks) as link:
            link.delayed = False
            small = {"num_hidden_layers": 2} | ({"vocab_size": 1024} if job.compiled else {})
            build(replace(job, architecture=job.architecture | small, recomputed=min(job.recomputed, 1)))()
        _free_memory()
        if job.compiled:
            compile_loss(job)
        _free_memory()


def measure(case: str, names: list[str], search: str, profile: bool) -> Figures:
    settings, results = SETTINGS[case.removesuffix("-compiled")], {}
    best = next(iter(settings))
    for name in names:
        workload, tried = WORKLOADS[name], {}
        for setting in settings if search == "all" or (workload.main and search == "main") else [best]:
            try:
                with emulated_link(workload.ranks, 0, workload.link_gbs) as link:
                    job = workload.job(case)
                    figures = _time(settings[setting](job), job, workload, link, profile and setting == best)
                tried[setting] = figures | {"setting": setting}
                _print(f"{name} {case} {setting}", figures)
            except torch.OutOfMemoryError:
                print(f"{name} {case} {setting}: out of memory", flush=True)
            _free_memory()
        if tried:
            best = max(tried, key=lambda setting: tried[setting]["tokens_per_s"])
            results[name] = tried[best] | {"tried": tried}
    return results


def _time(step: Step, job: Job, workload: Workload, link, profile: bool) -> Figures:
    on_gpu = job.device.type == "cuda"
    _free_memory()
    step()
    if workload.main:  # the second step is the first with moments and a learnt order
        step()
    mallocs = torch.cuda.memory_stats().get("num_device_alloc", 0) if on_gpu else 0
    busy, norms = link.traffic.seconds, []
    seconds = median_seconds(lambda: norms.append(step()), workload.steps, job.device)
    if not math.isfinite(float(norms[-1])):
        print("The stand-in values didn't stay finite, so the next figures can't be trusted.")
    figures = {"tokens_per_s": job.tokens / seconds, "step_ms": seconds * 1e3}
    figures["link_ms"] = (link.traffic.seconds - busy) / workload.steps * 1e3
    if on_gpu:
        figures["allocated_gib"] = torch.cuda.max_memory_allocated() / GIB
        figures["reserved_gib"] = torch.cuda.max_memory_reserved() / GIB
        figures["cuda_mallocs"] = torch.cuda.memory_stats()["num_device_alloc"] - mallocs
    link.delayed = False
    if workload.main:
        figures["exposed_ms"] = (seconds - median_seconds(step, 3, job.device)) * 1e3
        if profile:
            figures["copies"] = _copies(step, job.device)
    return figures


def _copies(step: Step, device: torch.device) -> list[tuple[str, int, float]]:
    """A step's copies, but the link's own, by the outermost op that asked for them: calls and device milliseconds."""
    with torch.profiler.profile() as profiler:
        median_seconds(step, 1, device)
    calls, microseconds = Counter(), Counter()
    for event in profiler.events():
        if event.name in COPIES:
            chain = [event]
            while chain[-1].cpu_parent is not None:
                chain.append(chain[-1].cpu_parent)
            if not any(outer.name in (LABEL, *COPIES) for outer in chain[1:]):
                asker = chain[-1].name.removeprefix("autograd::engine::evaluate_function: ").partition(" (")[0]
                calls[asker] += 1
                microseconds[asker] += event.device_time_total
    return [(asker, calls[asker], total / 1e3) for asker, total in microseconds.most_common()]


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _print(title: str, figures: Figures) -> None:
    print(f"{title}: " + ", ".join(f"{key} {value:,.5g}" for key, value in figures.items() if key != "copies"))
    for asker, calls, milliseconds in figures.get("copies", [])[:10]:
        print(f"  copies {milliseconds:7.2f} ms {calls:5} x {asker[:70]}")
    print(end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:-1])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--search", choices=["none", "main", "all"], default="main", help="where to try every setting")
    parser.add_argument("--profile", action="store_true", help="list each system's copies")
    parser.add_argument("--output", type=Path, help="add the figures to this JSON file")
    options = parser.parse_args()
    names = options.workloads
    cases = {
        case: Case(partial(measure, case, names, options.search, options.profile), partial(warm_up, case, names))
        for case in options.cases
    }
    results = run_cases(cases, options.output)
    pairs = [("engine", peer) for peer in CASES if peer.startswith("fsdp")]
    pairs += [(f"shard{mode}", peer + mode) for mode in MODES for peer in ("fsdp1", "fsdp2")]
    pairs += [(f"fully_shard{mode}", f"shard{mode}") for mode in MODES]
    for name in names:
        print(f"\n{name}, emulated link:")
        print_ratios({case: found[name] for case, found in results.items() if name in found}, "tokens_per_s", pairs)


if __name__ == "__main__":
    main()
