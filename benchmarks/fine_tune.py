"""Fine-tuning speed on the 1b shape, on chats of 100 to 2,000 tokens. Only real tokens count, never padding.

sft, lora, dpo            Broadloom
padding-free, flex        compiled transformers on the same packed rows, with FlashAttention-2 or FlexAttention
peft                      the first of those, with peft's LoRA
"""

from functools import partial

from benchmarks import corpus
from benchmarks.cases import Case, argument_parser, print_ratios, run_cases
from benchmarks.runs import (
    speed_case,
    train_broadloom,
    train_transformers,
    training_rows,
    workload_config,
)
from benchmarks.workloads import WORKLOADS

SFT, LORA = ["objective=sft"], ["objective=sft", "model.lora={rank: 16, alpha: 32}"]
KINDS = {
    "sft": (train_broadloom, SFT),
    "padding-free": (partial(train_transformers, attention="padding_free"), SFT),
    "flex": (partial(train_transformers, attention="flex_attention"), SFT),
    "lora": (train_broadloom, LORA),
    "peft": (partial(train_transformers, attention="padding_free"), LORA),
    "dpo": (train_broadloom, ["objective=dpo"]),
}


def make_case(workload: str, kind: str, steps: int, overrides: list[str]) -> Case:
    train, settings = KINDS[kind]
    data = corpus.preferences() if kind == "dpo" else corpus.chats()
    settings = [f"model.tokenizer={corpus.tokenizer()}", *settings, *overrides]
    config = workload_config(WORKLOADS[workload], data, steps, settings)
    if kind in ("sft", "dpo"):
        rows = training_rows(config).read(0, steps * config.training.batch_size)
        print(f"The rows of {kind} are {rows.document_lengths().sum() / rows.tokens.size:.2%} full.")
    return speed_case(train, config)


def main() -> None:
    parser = argument_parser(__doc__, list(KINDS), default=list(KINDS), steps=6)
    parser.add_argument("--workload", choices=WORKLOADS, default="1b")
    given = parser.parse_args()
    cases = {kind: make_case(given.workload, kind, given.steps, given.set) for kind in given.cases}
    results = run_cases(cases, given.output)
    print_ratios(results, "tokens_per_s", [("sft", "padding-free"), ("sft", "flex"), ("lora", "peft")])
    raise SystemExit(len(results) < len(cases))


if __name__ == "__main__":
    main()
