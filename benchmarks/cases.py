"""Runs each case of a benchmark in a process of its own, and reports it as it ends."""

import argparse
import gc
import json
import multiprocessing
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """Both parts run in one new process. All cases warm up at once, so that their compiles overlap."""

    measure: Callable[[], Figures]
    warm_up: Callable[[], object] | None = None


def argument_parser(
    description: str | None, kinds: list[str], default: list[str], steps: int
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=kinds, default=default, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=steps, help="default: %(default)s")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a config key")
    parser.add_argument("--output", type=Path, help="add the figures to this JSON file")
    return parser


def run_cases(cases: Mapping[str, Case], output: Path | None, alone: bool = True) -> dict[str, Figures]:
    """Return the figures of the cases that succeed. Unless each needs the device `alone`, they run at once."""
    context = multiprocessing.get_context("spawn")
    workers = {name: ProcessPoolExecutor(1, context) for name in cases}
    start = time.perf_counter()
    warming = {name: workers[name].submit(_warm_up, case.warm_up) for name, case in cases.items()}
    ready = [name for name, job in warming.items() if _outcome(name, job.result) is not None]
    print(f"Warmed up in {time.perf_counter() - start:.0f} s.", flush=True)
    for name in cases.keys() - ready:
        workers[name].shutdown()
    jobs = {} if alone else {name: workers[name].submit(cases[name].measure) for name in ready}
    results = {}
    for name in ready:
        start = time.perf_counter()
        job = jobs.get(name) or workers[name].submit(cases[name].measure)
        if figures := _outcome(name, job.result):
            results[name] = figures
            report(name, figures | {"case_s": round(time.perf_counter() - start)}, output)
        workers[name].shutdown()
    return results


def print_ratios(results: Mapping[str, Figures], key: str, pairs: list[tuple[str, str]]) -> None:
    for name, baseline in pairs:
        if name in results and baseline in results:
            print(f"{key} of {name} / {baseline}: {results[name][key] / results[baseline][key]:.4f}")


def _warm_up(work: Callable[[], object] | None) -> bool:
    import torch

    if work is not None:
        work()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return True


def _outcome(name: str, wait: Callable[[], Any]) -> Any:
    try:
        return wait()
    except Exception as error:
        print(f"{name} failed:\n{''.join(traceback.format_exception(error.__cause__ or error))[-3000:]}", flush=True)
        return None


def report(name: str, figures: Figures, output: Path | None) -> None:
    numbers = (f"{key} {value:,.6g}" for key, value in figures.items() if isinstance(value, int | float))
    print(f"{name}: {', '.join(numbers)}", flush=True)
    for kernel, calls, milliseconds in figures.get("profile", [])[:12]:
        print(f"  {milliseconds:8.1f} ms {calls:5} x {kernel[:70]}", flush=True)
    if output:
        earlier = json.loads(output.read_text()) if output.exists() else {}
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(earlier | {name: figures}, indent=1))
