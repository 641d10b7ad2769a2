"""Small models trained from scratch on the source of the installed packages: dense, S2, and a sliding window alone.

Each is trained from two seeds, and scored on held-out tokens that lie past the window in their documents.
"""

import json
import statistics
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks import corpus
from benchmarks.cases import Case, argument_parser, run_cases
from benchmarks.runs import train_broadloom, training_rows
from broadloom.config import Config, load_config
from broadloom.data import IGNORED

LENGTH, WINDOW = 2048, 128
ARCHITECTURE = {
    "model_type": "qwen3",
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "rope_theta": 500_000.0,
}
SLIDING = {"use_sliding_window": "true", "sliding_window": WINDOW, "max_window_layers": 0}
MASKS = {
    "dense": [],
    "s2": [f"model.sparse_attention={{block: 64, local_blocks: {WINDOW // 64}, stride: 4, dense_layers: [3, 6]}}"],
    "window": [f"model.architecture.{key}={value}" for key, value in SLIDING.items()],
}


def long_documents() -> str:
    """A folder of the files' stretches of a whole row's length.

    A held-out file gives only its first stretch, so that no long file rules the score, and only tokens past the window
    are targets in it.
    """

    def write(folder: Path) -> None:
        bpe = Tokenizer.from_file(f"{corpus.tokenizer()}/tokenizer.json")
        texts = [text for text in corpus.installed_sources() if len(text) >= 2 * LENGTH]
        batches = (bpe.encode_batch_fast(texts[start : start + 1024]) for start in range(0, len(texts), 1024))
        files = [np.array(encoded.ids, np.uint16) for batch in batches for encoded in batch if len(encoded) >= LENGTH]
        folder.mkdir(exist_ok=True)
        held_out, end = files[::20], bpe.token_to_id(corpus.END)
        with (folder / "validation.jsonl").open("w") as validation:
            for ids in (ids[:LENGTH].tolist() for ids in held_out):
                labels = [IGNORED] * (WINDOW + 1) + ids[WINDOW + 1 :]
                print(json.dumps({"input_ids": ids, "labels": labels}), file=validation)
        trained = [ids[: len(ids) // LENGTH * LENGTH] for index, ids in enumerate(files) if index % 20]
        rows = np.concatenate(trained).reshape(-1, LENGTH)
        rows[:, -1] = end
        rows.tofile(folder / "train.bin")

    return corpus.made_once(f"installed-documents-{LENGTH}-{WINDOW}", write)


def run_config(steps: int, overrides: list[str]) -> Config:
    settings = {
        "output": "unused",
        "model": {"architecture": ARCHITECTURE, "tokenizer": corpus.tokenizer()},
        "data": {
            "train": f"{long_documents()}/train.bin",
            "validation": f"{long_documents()}/validation.jsonl",
            "sequence_length": LENGTH,
        },
        "training": {"steps": steps, "batch_size": 6, "micro_batch_size": 6, "recompute_layers": 0},
        "optimizer": {"lr": 1.5e-3, "betas": [0.9, 0.99], "warmup_steps": steps // 20, "schedule": "linear"},
        "checkpoint": {"enabled": False},
    }
    config = load_config(settings, overrides)
    training_rows(config)
    return config


def print_table(losses: dict[str, list[float]], seeds: list[int]) -> None:
    print(f"\n| attention | {' | '.join(f'seed {seed}' for seed in seeds)} | mean | against dense |")
    print("|---" * (len(seeds) + 3) + "|")
    for mask, values in losses.items():
        mean = statistics.mean(values)
        gap = f"{mean / statistics.mean(losses['dense']) - 1:+.2%}" if "dense" in losses else ""
        print(f"| {mask} | {' | '.join(f'{loss:.4f}' for loss in [*values, mean])} | {gap} |")


def main() -> None:
    parser = argument_parser(__doc__, list(MASKS), default=list(MASKS), steps=6000)
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0, 1], help="each sets the weights and the rows' order"
    )
    given = parser.parse_args()
    configs = {
        f"{mask} seed {seed}": run_config(given.steps, [f"seed={seed}", *MASKS[mask], *given.set])
        for mask in given.cases
        for seed in given.seeds
    }
    folder = Path(long_documents())
    held_out = len((folder / "validation.jsonl").read_text().splitlines())
    print(f"{(folder / 'train.bin').stat().st_size // 2:,} tokens to train on, and {held_out:,} held-out files.")
    cases = {name: Case(partial(train_broadloom, config)) for name, config in configs.items()}
    results = run_cases(cases, given.output, alone=False)
    if len(results) < len(cases):
        raise SystemExit(1)
    losses = {mask: [results[f"{mask} seed {seed}"]["validation_loss"] for seed in given.seeds] for mask in given.cases}
    print_table(losses, given.seeds)


if __name__ == "__main__":
    main()
