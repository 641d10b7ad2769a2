"""How long the report of a very long run takes to write, and to open in Chromium: `python -m benchmarks.report`."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from broadloom.report.page import write_report
from tests.report.browser import open_browser


def write_metrics(path, steps):
    chance = random.Random(0)
    with path.open("w") as file:
        for step in range(1, steps + 1):
            speed = chance.gauss(65_000, 300)
            row = {"step": step, "loss": 2 + 9 * step**-0.3 + chance.gauss(0, 0.02), "grad_norm": chance.random()}
            row |= {"lr": 3e-4 * (1 - step / steps), "target_tokens": chance.randint(65_000, 65_536)}
            row |= {"tokens_per_s": speed, "mfu": speed / 120_000, "memory_allocated": 2**35, "memory_reserved": 2**36}
            if step % 1000 == 0:
                row["validation_loss"] = row["loss"] + 0.1
            file.write(json.dumps(row) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder, open_browser() as browser:
        write_metrics(Path(folder) / "metrics.jsonl", steps)
        started = time.perf_counter()
        path = write_report([Path(folder)])
        print(f"{steps:,} steps: written in {time.perf_counter() - started:.2f} s, {path.stat().st_size / 1e6:.1f} MB")
        for _ in range(3):
            page = browser.new_page()
            started = time.perf_counter()
            page.goto(path.as_uri())
            page.evaluate("new Promise(requestAnimationFrame)")
            print(f"opened with {page.locator('canvas').count()} plots in {time.perf_counter() - started:.2f} s")
            page.close()


if __name__ == "__main__":
    main()
