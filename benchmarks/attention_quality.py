"""Small models trained from scratch on the same Python source: dense, S2, and a sliding window alone.

Each is trained from two seeds, and scored on held-out tokens that lie past the window in their documents.
"""

import json
import statistics
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks import corpus
from benchmarks.cases import Case, argument_parser, run_cases
from benchmarks.runs import train_broadloom, training_rows
from broadloom.config import Config, load_config
from broadloom.data import IGNORED

LENGTH, WINDOW, SEEDS = 2048, 128, (0, 1)
ARCHITECTURE = {
    "model_type": "qwen3",
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "rope_theta": 500_000.0,
}
SLIDING = {"use_sliding_window": "true", "sliding_window": WINDOW, "max_window_layers": 0}
MASKS = {
    "dense": [],
    "s2": [f"model.sparse_attention={{block: 64, local_blocks: {WINDOW // 64}, stride: 4, dense_layers: [2]}}"],
    "window": [f"model.architecture.{key}={value}" for key, value in SLIDING.items()],
}


def long_documents() -> str:
    """A folder of the files' stretches of a whole row's length.

    A held-out file gives only its first stretch, so that no long file rules the score, and only tokens past the window
    are targets in it.
    """

    def write(folder: Path) -> None:
        bpe = Tokenizer.from_file(f"{corpus.tokenizer()}/tokenizer.json")
        texts = [json.loads(line)["text"] for line in Path(corpus.training_text()).read_text().splitlines()]
        files = [encoded.ids for encoded in bpe.encode_batch_fast(texts) if len(encoded) >= LENGTH]
        folder.mkdir(exist_ok=True)
        with (folder / "train.jsonl").open("w") as train, (folder / "validation.jsonl").open("w") as validation:
            for index, ids in enumerate(files):
                if index % 10 == 0:
                    labels = [IGNORED] * (WINDOW + 1) + ids[WINDOW + 1 : LENGTH]
                    print(json.dumps({"input_ids": ids[:LENGTH], "labels": labels}), file=validation)
                else:
                    for stop in range(LENGTH, len(ids) + 1, LENGTH):
                        print(json.dumps({"input_ids": ids[stop - LENGTH : stop]}), file=train)

    return corpus.made_once(f"long-documents-{LENGTH}-{WINDOW}", write)


def run_config(steps: int, overrides: list[str]) -> Config:
    settings = {
        "output": "unused",
        "model": {"architecture": ARCHITECTURE, "tokenizer": corpus.tokenizer()},
        "data": {
            "train": f"{long_documents()}/train.jsonl",
            "validation": f"{long_documents()}/validation.jsonl",
            "sequence_length": LENGTH,
        },
        "training": {"steps": steps, "batch_size": 6, "micro_batch_size": 6, "recompute_layers": 0},
        "optimizer": {"lr": 2.5e-3, "warmup_steps": steps // 24, "schedule": "wsd", "decay_steps": -(-steps // 2)},
        "checkpoint": {"enabled": False},
    }
    config = load_config(settings, overrides)
    training_rows(config)
    return config


def print_table(losses: dict[str, list[float]]) -> None:
    print(f"\n| attention | {' | '.join(f'seed {seed}' for seed in SEEDS)} | mean | against dense |")
    print("|---" * (len(SEEDS) + 3) + "|")
    for mask, values in losses.items():
        mean = statistics.mean(values)
        gap = f"{mean / statistics.mean(losses['dense']) - 1:+.2%}" if "dense" in losses else ""
        print(f"| {mask} | {' | '.join(f'{loss:.4f}' for loss in [*values, mean])} | {gap} |")


def main() -> None:
    given = argument_parser(__doc__, list(MASKS), default=list(MASKS), steps=2400).parse_args()
    cases = {
        f"{mask} seed {seed}": Case(
            partial(train_broadloom, run_config(given.steps, [f"seed={seed}", *MASKS[mask], *given.set]))
        )
        for mask in given.cases
        for seed in SEEDS
    }
    results = run_cases(cases, given.output, alone=False)
    if len(results) < len(cases):
        raise SystemExit(1)
    print_table({mask: [results[f"{mask} seed {seed}"]["validation_loss"] for seed in SEEDS] for mask in given.cases})


if __name__ == "__main__":
    main()
