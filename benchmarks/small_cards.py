"""Speed and memory of the settings that fit more model on a card, each beside the memory that `plan` predicts.

lora, qlora            Llama-3-8B's shape with rank 16, in rows of 4,096 with every block recomputed
qlora-10               the same in 10 GiB, with the planner's own choices
64k, 64k-s2, 100k      one long row in 22.5 GiB
70b                    one row of 4,096
compact                Mistral-7B's shape, trained whole with compact state
adamw, muon            the 1b workload
"""

from typing import NamedTuple

from benchmarks import corpus
from benchmarks.cases import Case, argument_parser, print_ratios, run_cases
from benchmarks.runs import speed_case, train_beside_plan, workload_config
from benchmarks.workloads import WORKLOADS, Workload

LORA = ("model.lora={rank: 16}",)
QLORA = (*LORA, "model.quantize=nf4")
PLANNED, RECOMPUTED = ("training.recompute_layers=null",), ("training.recompute_layers=all",)
S2 = ("model.sparse_attention={stride: 8}",)


class Kind(NamedTuple):
    workload: Workload
    settings: tuple[str, ...]
    cap_gib: float | None = None  # on what torch may reserve


KINDS = {
    "lora": Kind(Workload("8b", 4096, 4, 1), LORA + RECOMPUTED),
    "qlora": Kind(Workload("8b", 4096, 4, 1), QLORA + RECOMPUTED),
    "qlora-10": Kind(Workload("8b", 4096, 4, 1), QLORA + PLANNED, 10),
    "64k": Kind(Workload("8b", 65_536, 1, 1), QLORA + PLANNED, 22.5),
    "64k-s2": Kind(Workload("8b", 65_536, 1, 1), QLORA + PLANNED + S2, 22.5),
    "100k": Kind(Workload("8b", 100_000, 1, 1), QLORA + RECOMPUTED, 22.5),
    "70b": Kind(Workload("70b", 4096, 1, 1), QLORA + PLANNED),
    "compact": Kind(Workload("mistral-7b", 8192, 4, 1), ("optimizer.state=compact", *PLANNED)),
    "adamw": Kind(WORKLOADS["1b"], ()),
    "muon": Kind(WORKLOADS["1b"], ("optimizer.name=muon",)),
}


def make_case(kind: Kind, steps: int, overrides: list[str]) -> Case:
    workload, settings, cap = kind
    steps = min(steps, 2) if workload.batch_size == 1 else steps  # such a step takes up to half a minute
    data = corpus.full_rows(workload.sequence_length, workload.batch_size * steps)
    settings = (f"model.tokenizer={corpus.tokenizer()}", *settings, *overrides)
    return speed_case(train_beside_plan, workload_config(workload, data, steps, settings), cap_gib=cap)


def main() -> None:
    given = argument_parser(__doc__, list(KINDS), default=list(KINDS), steps=4).parse_args()
    cases = {name: make_case(KINDS[name], given.steps, given.set) for name in given.cases}
    results = run_cases(cases, given.output)
    print_ratios(results, "tokens_per_s", [("qlora", "lora"), ("adamw", "muon"), ("64k-s2", "64k")])
    raise SystemExit(len(results) < len(cases))


if __name__ == "__main__":
    main()
