"""The validation loss of a model of SmolLM2-135M's shape, trained on real text from the same weights and rows."""

from functools import partial
from pathlib import Path

from benchmarks import corpus
from benchmarks.cases import Case, argument_parser, print_ratios, run_cases
from benchmarks.runs import train_broadloom, train_transformers, workload_config
from benchmarks.workloads import Workload

TRAINERS = {
    "bf16": train_broadloom,
    "fp8": train_broadloom,
    "transformers": partial(train_transformers, attention="padding_free"),
}
WORKLOAD = Workload("135m", sequence_length=1024, batch_size=12, micro_batch_size=12)


def write_initial_weights(folder: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM, set_seed

    set_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**WORKLOAD.architecture)).save_pretrained(folder)


def main() -> None:
    given = argument_parser(__doc__, list(TRAINERS), default=["bf16", "transformers"], steps=200).parse_args()
    settings = [
        f"model.pretrained={corpus.made_once('initial-135m', write_initial_weights)}",
        f"model.tokenizer={corpus.tokenizer()}",
        f"data.validation={corpus.validation_text()}",
        "optimizer.lr=5e-4",
        f"optimizer.warmup_steps={given.steps // 5}",
        *given.set,
    ]
    cases = {}
    for kind in given.cases:
        precision = ["training.precision=fp8"] if kind == "fp8" else []
        config = workload_config(WORKLOAD, corpus.training_text(), given.steps, settings + precision)
        cases[f"quality-{given.steps} {kind}"] = Case(partial(TRAINERS[kind], config))
    results = run_cases(cases, given.output, alone=False)
    pairs = [("bf16", "transformers"), ("fp8", "bf16")]
    print_ratios(
        results, "validation_loss", [(f"quality-{given.steps} {a}", f"quality-{given.steps} {b}") for a, b in pairs]
    )
    raise SystemExit(len(results) < len(cases))


if __name__ == "__main__":
    main()
