"""Seconds from the `train` command to its first finished step on real text, with cold and warm kernel caches."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import corpus
from benchmarks.cases import report
from benchmarks.runs import workload_config
from benchmarks.workloads import WORKLOADS
from broadloom.config import dump_config


def seconds_to_first_step(config: Path, output: Path, caches: Path) -> float:
    command = [sys.executable, "-m", "broadloom", "train", str(config), f"output={output}"]
    environment = os.environ | {"TRITON_CACHE_DIR": str(caches / "triton"), "CUDA_CACHE_PATH": str(caches / "cuda")}
    metrics, start = output / "metrics.jsonl", time.perf_counter()
    with subprocess.Popen(command, env=environment) as job:
        while job.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        seconds = time.perf_counter() - start
    if job.returncode:
        raise SystemExit(job.returncode)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="1b")
    parser.add_argument("--output", type=Path, help="add the figures to this JSON file")
    given = parser.parse_args()
    settings = [f"model.tokenizer={corpus.tokenizer()}", "optimizer.warmup_steps=0"]
    config = workload_config(WORKLOADS[given.workload], corpus.training_text(), 1, settings)
    with tempfile.TemporaryDirectory() as name:
        folder, path = Path(name), Path(name) / "run.yaml"
        path.write_text(dump_config(config))
        figures = {f"{state}_s": seconds_to_first_step(path, folder / state, folder) for state in ("cold", "warm")}
    report(f"{given.workload} start-up", figures, given.output)


if __name__ == "__main__":
    main()
