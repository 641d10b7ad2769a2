"""Pretraining speed and memory through the real trainer, beside compiled transformers.

bf16, fp8, transformers   one document in each row
flash                     transformers on FlashAttention-2, which skips what a sliding window hides
modules                   bf16, on transformers' layers in this engine
packed                    bf16, on packed real text; with --steps 50 it shows whether memory fragments
floor                     only the step's products and attention
"""

from functools import partial

from benchmarks import corpus
from benchmarks.cases import Case, Figures, argument_parser, print_ratios, run_cases
from benchmarks.runs import speed_case, train_beside_plan, train_transformers, workload_config
from benchmarks.workloads import WORKLOADS, Workload

PEERS = {"transformers": "sdpa", "flash": "padding_free"}
KINDS = ["bf16", "fp8", "modules", "packed", *PEERS, "floor"]


def measure_floor(workload: Workload) -> Figures:
    from benchmarks import floor

    return floor.measure(workload, steps=3)


def make_case(workload: Workload, kind: str, steps: int, overrides: list[str], profile: bool) -> Case:
    if kind == "floor":
        return Case(partial(measure_floor, workload))
    data = corpus.training_text() if kind == "packed" else corpus.full_rows(workload.sequence_length)
    overrides = [f"model.tokenizer={corpus.tokenizer()}", *overrides]
    if kind in PEERS:
        peer = partial(train_transformers, attention=PEERS[kind])
        return speed_case(peer, workload_config(workload, data, steps, overrides))
    if kind == "fp8":
        overrides = ["training.precision=fp8", *overrides]
    if kind == "modules":
        overrides = ["model.implementation=transformers", *overrides]
    if profile:
        overrides = [f"training.steps={steps + 1}", f"logging.profile_steps=[{steps + 1}]", *overrides]
    return speed_case(train_beside_plan, workload_config(workload, data, steps, [*workload.overrides, *overrides]))


def main() -> None:
    parser = argument_parser(__doc__, KINDS, default=["bf16", "transformers"], steps=7)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["1b", "8b-slice"])
    parser.add_argument("--profile", action="store_true", help="trace one more step, and list its longest kernels")
    given = parser.parse_args()
    cases = {
        f"{name} {kind}": make_case(WORKLOADS[name], kind, given.steps, given.set, given.profile)
        for name in given.workloads
        for kind in given.cases
    }
    results = run_cases(cases, given.output)
    pairs = [
        ("bf16", "transformers"),
        ("bf16", "flash"),
        ("fp8", "transformers"),
        ("modules", "transformers"),
        ("packed", "bf16"),
        ("bf16", "floor"),
    ]
    print_ratios(
        results, "tokens_per_s", [(f"{name} {a}", f"{name} {b}") for name in given.workloads for a, b in pairs]
    )
    raise SystemExit(len(results) < len(cases))


if __name__ == "__main__":
    main()
