"""What the optimizers reach on real text, with a model of SmolLM2-135M's shape.

compact    the validation loss with compact and with full state, as the mean of two seeds
muon       how many fewer tokens Muon needs for AdamW's final loss, each at the best of three learning rates. Muon's
           shorter runs have whole schedules of their own, and the length that matches is interpolated between them.
"""

from functools import partial
from statistics import mean

import numpy as np

from benchmarks import corpus
from benchmarks.cases import Case, argument_parser, run_cases
from benchmarks.quality import WORKLOAD
from benchmarks.runs import train_broadloom, workload_config

RATES, SHARES = (5e-4, 1.5e-3, 4e-3), (0.35, 0.5)


def losses(runs: dict[str, tuple[int, list[str]]], given) -> dict[str, float]:
    cases = {}
    for name, (steps, own) in runs.items():
        settings = [f"model.tokenizer={corpus.tokenizer()}", f"data.validation={corpus.validation_text()}"]
        settings += ["optimizer.lr=5e-4", f"optimizer.warmup_steps={steps // 5}", *own, *given.set]
        cases[name] = Case(partial(train_broadloom, workload_config(WORKLOAD, corpus.training_text(), steps, settings)))
    results = run_cases(cases, given.output, alone=False)
    return {name: results[name]["validation_loss"] for name in runs}


def compare_states(given) -> None:
    states = ("full", "compact")
    runs = {f"{s} {seed}": (given.steps, [f"optimizer.state={s}", f"seed={seed}"]) for s in states for seed in (0, 1)}
    found = losses(runs, given)
    full, compact = (mean(found[f"{state} {seed}"] for seed in (0, 1)) for state in states)
    print(f"validation_loss of compact / full: {compact / full:.4f}")


def compare_optimizers(given) -> None:
    def run(name: str, rate: float, share: float = 1.0) -> tuple[int, list[str]]:
        return round(share * given.steps), [f"optimizer.name={name}", f"optimizer.lr={rate}"]

    found = losses({f"{name} {rate}": run(name, rate) for name in ("adamw", "muon") for rate in RATES}, given)
    target, rate = min(found[f"adamw {rate}"] for rate in RATES), min(RATES, key=lambda rate: found[f"muon {rate}"])
    shorter = losses({f"muon {rate} x {share}": run("muon", rate, share) for share in SHARES}, given)
    curve = [*shorter.values(), found[f"muon {rate}"]]
    share = np.interp(target, curve[::-1], [1.0, *SHARES[::-1]])
    bound = "at most " if target > curve[0] else "more than " if target < curve[-1] else ""
    print(f"Muon reaches AdamW's loss of {target:.4f} in {bound}{share:.0%} of its tokens.")


def main() -> None:
    comparisons = {"compact": compare_states, "muon": compare_optimizers}
    given = argument_parser(__doc__, list(comparisons), default=list(comparisons), steps=500).parse_args()
    for name in given.cases:
        comparisons[name](given)


if __name__ == "__main__":
    main()
