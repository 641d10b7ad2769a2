"""Draws the figures that `benchmarks.train --output` wrote, and prints each profile's top ten lines as Markdown."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.cases import Figures
from benchmarks.workloads import WORKLOADS

BARS = {
    "transformers": ("transformers, compiled", "#9aa0a6"),
    "bf16": ("Broadloom, bf16", "#1a73e8"),
    "packed": ("Broadloom, bf16, packed text", "#8ab4f8"),
    "floor": ("bf16 products and attention alone", "#dadce0"),
    "fp8": ("Broadloom, FP8", "#188038"),
}


def draw(results: dict[str, Figures], path: Path) -> None:
    panels = {name: [kind for kind in BARS if f"{name} {kind}" in results] for name in WORKLOADS}
    panels = {name: kinds for name, kinds in panels.items() if kinds}
    heights = [len(kinds) for kinds in panels.values()]
    figure = Figure(figsize=(8, 0.3 * sum(heights) + 0.5 * len(heights)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, kinds) in zip(column, panels.items(), strict=True):
        labels, colours = zip(*(BARS[kind] for kind in kinds), strict=True)
        bars = axes.barh(labels, [results[f"{name} {kind}"]["tokens_per_s"] for kind in kinds], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=4)
        axes.set_title(f"{name}, tokens a second", loc="left", fontsize=11)
        axes.set(xticks=[], xmargin=0.15)
        axes.tick_params(length=0)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
    figure.savefig(path)


def print_profile(name: str, profile: list[tuple[str, int, float]]) -> None:
    total = sum(milliseconds for *_, milliseconds in profile)
    print(f"\n| {name}: {total:,.0f} ms of kernels | calls | ms | share |\n|---|--:|--:|--:|")
    for kernel, calls, milliseconds in profile[:10]:
        print(f"| `{kernel[:70]}` | {calls} | {milliseconds:.1f} | {milliseconds / total:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "figures", type=Path, nargs="+", help="JSON files; a later one's case replaces an earlier one's"
    )
    parser.add_argument("--picture", type=Path, default=Path("speed.svg"))
    given = parser.parse_args()
    results = {name: figures for path in given.figures for name, figures in json.loads(path.read_text()).items()}
    draw(results, given.picture)
    for name, figures in results.items():
        if "profile" in figures:
            print_profile(name, figures["profile"])


if __name__ == "__main__":
    main()
