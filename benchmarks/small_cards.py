"""Speed and memory of the settings that fit more model on a card, each beside the memory that `plan` predicts.

lora, qlora            Llama-3-8B's shape with rank 16, in rows of 4,096 with every block recomputed
qlora-10               the same in 10 GiB, with the planner's own choices
64k, 64k-s2, 100k      one long row in 22.5 GiB
70b                    one row of 4,096
compact                Mistral-7B's shape, trained whole with compact state
adamw, muon            the 1b workload
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

from benchmarks import corpus
from benchmarks.cases import Case, Figures, argument_parser, print_ratios, run_cases
from benchmarks.runs import GIB, train_broadloom, workload_config
from benchmarks.workloads import WORKLOADS, Workload
from broadloom.config import Config

LORA = ("model.lora={rank: 16}",)
QLORA = (*LORA, "model.quantize=nf4")
PLANNED, RECOMPUTED = ("training.recompute_layers=null",), ("training.recompute_layers=all",)
S2 = ("model.sparse_attention={stride: 8}",)
_UNCOUNTED = 1.5  # GiB of a card that the planner leaves to the driver and to fragmentation, as of 24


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
    "100k": Kind(Workload("8b", 100_000, 1, 1), QLORA + PLANNED, 22.5),
    "70b": Kind(Workload("70b", 4096, 1, 1), QLORA + PLANNED),
    "compact": Kind(Workload("mistral-7b", 8192, 4, 1), ("optimizer.state=compact", *PLANNED)),
    "adamw": Kind(WORKLOADS["1b"], ()),
    "muon": Kind(WORKLOADS["1b"], ("optimizer.name=muon",)),
}


def measure(config: Config, cap_gib: float | None) -> Figures:
    import torch

    from broadloom.plan.estimate.memory import peak_memory
    from broadloom.training.startup import setup

    jobs, configured = [], setup.configured

    def on_the_smaller_card(job, hardware):
        jobs.append(configured(job, replace(hardware, memory_gib=card) if cap_gib else hardware))
        return jobs[-1]

    if cap_gib:
        card = cap_gib + _UNCOUNTED * cap_gib / 22.5
        if torch.cuda.is_available():
            torch.cuda.set_per_process_memory_fraction(cap_gib * GIB / torch.cuda.mem_get_info()[1])
    with patch.object(setup, "configured", on_the_smaller_card):
        figures = train_broadloom(config)
    planned = peak_memory(jobs[0]) / GIB
    return (
        figures
        | {"planned_gib": planned, "plan_error": planned / figures["allocated_gib"] - 1}
        | jobs[0].choice._asdict()
    )


def main() -> None:
    given = argument_parser(__doc__, list(KINDS), default=list(KINDS), steps=4).parse_args()
    cases = {}
    for name in given.cases:
        workload, settings, cap = KINDS[name]
        data = corpus.full_rows(workload.sequence_length, workload.batch_size * given.steps)
        settings = (f"model.tokenizer={corpus.tokenizer()}", *settings, *given.set)
        cases[name] = Case(partial(measure, workload_config(workload, data, given.steps, settings), cap))
    results = run_cases(cases, given.output)
    print_ratios(results, "tokens_per_s", [("qlora", "lora"), ("adamw", "muon"), ("64k-s2", "64k")])
    raise SystemExit(len(results) < len(cases))


if __name__ == "__main__":
    main()
