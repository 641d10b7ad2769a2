"""Our engine, `shard()` and `fully_shard()` against FSDP1 and FSDP2: one rank of a large job, on an emulated link.

    python -m benchmarks.sharding --workloads 70b --cases shard fsdp1 shard-keeping engine-keeping

A system is built once. It is timed at 350 GB/s, on a link so slow that traffic about equals compute, and with no link.
The last gives its compute, and the link's count its traffic: no step can be shorter than either. Speeds are one rank's,
with one row a step. A case that ends in `-keeping` spends its spare memory on blocks that stay gathered, and
skips the fast link.
"""

import argparse
import gc
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

import broadloom
from benchmarks.cases import Case, Figures, run_cases
from benchmarks.sharding_systems import SETTINGS, Job, Step, compile_loss
from benchmarks.workloads import SHAPES
from broadloom.comm.link import LABEL, emulated_link
from broadloom.comm.link_timing import Link, Traffic
from broadloom.training.rehearsal import median_seconds

GIB = 2**30
CASES = [*SETTINGS, *(f"{system}-keeping" for system in SETTINGS if system != "fsdp1")]  # FSDP1 keeps all or none
COPIES = ("aten::copy_", "aten::_foreach_copy_", "aten::cat", "aten::_chunk_cat", "aten::split_with_sizes_copy")


@dataclass(frozen=True)
class Workload:
    shape: str
    ranks: int
    tokens: int = 2048
    recomputed: int = 0
    kept: int = 0  # blocks that fit in what an H100 has to spare
    steps: int = 2
    reduce: str = "bf16"

    @property
    def links(self) -> tuple[float, float]:
        """GB/s. On the slow one, the 6 bytes of a weight take as long as its 6 FLOPs a token do at 512 TFLOP/s."""
        return 350.0, 512e3 / self.tokens

    def job(self, case: str, compiled: bool) -> Job:
        kept = self.kept * case.endswith("-keeping")
        return Job(SHAPES[self.shape], self.ranks, self.tokens, self.recomputed, kept, self.reduce, compiled)


YAFSDP_ROWS = {
    "8b": Workload("8b", 64, kept=32, steps=5),
    "8b-4096": Workload("8b", 64, tokens=4096, kept=32, steps=3),
    "34b": Workload("34b", 256, kept=28),
    "70b": Workload("70b", 256, recomputed=20, kept=13),
}
WORKLOADS = YAFSDP_ROWS | {
    "8b-fp32-reduce": Workload("8b", 64, kept=32, steps=3, reduce="fp32"),
    "tiny": Workload("tiny", 4, tokens=64, recomputed=1, kept=1),  # tries the benchmark on a CPU
}


def making_room(link: Link, carveout: int) -> AbstractContextManager:
    """A carveout goes with NCCL_CGA_CLUSTER_SIZE=1. Without one, NCCL keeps its default."""
    link.cluster = 1 if carveout else 4
    return broadloom.carveout(carveout)


def warm_up(case: str, workloads: Sequence[Workload], compiled: bool, carveouts: Sequence[int]) -> None:
    """Steps of one layer compile and load what a workload needs, in little memory."""
    torch._dynamo.config.recompile_limit = 64
    build = next(iter(SETTINGS[case.removesuffix("-keeping")].values()))
    for workload in workloads:
        job, recomputed = workload.job(case, compiled), min(workload.recomputed, 1)
        compiles_loss = compiled and not case.startswith("engine")
        small = {"num_hidden_layers": 1} | ({"vocab_size": 1024} if compiles_loss else {})
        with emulated_link(job.ranks) as link:
            step = build(replace(job, architecture=job.architecture | small, recomputed=recomputed, kept=0))
            for count in {0, *carveouts}:
                with making_room(link, count):
                    step()
        del step
        _free_memory()
        if compiles_loss:
            compile_loss(job)


def measure(case: str, options: argparse.Namespace) -> Figures:
    """By workload and link, the figures of the fastest setting."""
    settings, results = list(SETTINGS[case.removesuffix("-keeping")].items()), {}
    for name in options.workloads:
        workload, tried = WORKLOADS[name], []
        workload = replace(workload, recomputed=options.recomputed or workload.recomputed)
        for setting, build in settings if options.search else settings[:1]:
            _free_memory()
            try:
                with emulated_link(workload.ranks) as link:
                    job = workload.job(case, not options.eager)
                    found = time_links(case, build(job), job, workload, link, options)
            except torch.OutOfMemoryError:
                print(f"{name} {case} {setting}: out of memory", flush=True)
                continue
            for figures in found:
                _print(f"{name} {case} {setting}", figures)
            tried += [figures | {"setting": setting} for figures in found]
        for figures in sorted(tried, key=lambda figures: figures["tokens_per_s"]):
            results[f"{name}, {figures['link_gbs']:g} GB/s"] = figures
    return results


def time_links(
    case: str, step: Step, job: Job, workload: Workload, link: Link, options: argparse.Namespace
) -> list[Figures]:
    """The figures of each link and carveout. Memory is the peak so far, which is why the fast link comes first."""
    found, norms, carveouts = [], [], options.carveout

    def milliseconds(steps: int, carveout: int) -> float:
        with making_room(link, carveout):
            return 1e3 * median_seconds(lambda: norms.append(step()), steps, job.device)

    milliseconds(2, carveouts[0])  # the second step is the first with moments
    for link.gigabytes_per_second in workload.links[case.endswith("-keeping") :]:
        for carveout in carveouts:
            link.traffic = Traffic()
            step_ms = milliseconds(workload.steps, carveout)
            found.append({"link_gbs": link.gigabytes_per_second, "carveout": carveout, "step_ms": step_ms})
            found[-1] |= {"tokens_per_s": 1e3 * job.tokens / step_ms, **_memory(job.device)}
            found[-1]["traffic_ms"] = 1e3 * link.traffic.seconds / workload.steps
    link.delayed, link.gathering = False, case.startswith("fsdp")  # FSDP gathers into new memory, which must be written
    alone = {"compute_ms": milliseconds(workload.steps, 0)}
    if not all(map(math.isfinite, norms)):
        print("The stand-in values didn't stay finite, so the next figures can't be trusted.")
    found[-1] |= {"copies": _copies(step, job.device)} if options.profile else {}
    return [figures | alone for figures in found]


def _memory(device: torch.device) -> Figures:
    stats = torch.cuda.memory_stats() if device.type == "cuda" else {}
    return {f"{kind}_gib": stats.get(f"{kind}_bytes.all.peak", 0) / GIB for kind in ("allocated", "reserved")}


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


def print_table(results: dict[str, Figures]) -> None:
    columns = "tokens/s", "Over FSDP1", "Step, ms", "Compute", "Traffic", "Over the longer", "Reserved GiB"
    print(f"\n| Emulated link | System | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    for row in dict.fromkeys(row for found in results.values() for row in found):
        peer = results.get("fsdp1", {}).get(row)
        for case, own in ((case, found[row]) for case, found in results.items() if row in found):
            step, compute, traffic = (own[f"{part}_ms"] for part in ("step", "compute", "traffic"))
            speed = f"{own['tokens_per_s']:,.0f} | " + (f"{peer['step_ms'] / step:.3f}" if peer else "")
            bounds = f"{step:,.0f} | {compute:,.0f} | {traffic:,.0f} | {step / max(compute, traffic) - 1:+.1%}"
            print(f"| {row} | {case} | {speed} | {bounds} | {own['reserved_gib']:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(YAFSDP_ROWS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--recomputed", type=int, help="layers, in place of the workload's")
    parser.add_argument("--carveout", nargs="+", type=int, default=[16, 0], help="each system keeps its fastest")
    parser.add_argument("--search", action="store_true", help="try each system's other prefetch settings too")
    parser.add_argument("--eager", action="store_true", help="don't compile transformers' layers")
    parser.add_argument("--profile", action="store_true", help="list each system's copies")
    parser.add_argument("--compile-only", action="store_true", help="fill the compilers' caches, and time nothing")
    parser.add_argument("--output", type=Path, help="add the figures to this JSON file")
    options = parser.parse_args()
    warming = [WORKLOADS[name] for name in options.workloads], not options.eager, options.carveout
    cases = {
        case: Case(dict if options.compile_only else partial(measure, case, options), partial(warm_up, case, *warming))
        for case in options.cases
    }
    if results := run_cases(cases, options.output):
        print_table(results)


if __name__ == "__main__":
    main()
