"""Speed and memory of data preparation, beside the tokenizer's own batch speed.

    python -m benchmarks.preparation --megabytes 100 1000 --shape text
    python -m benchmarks.preparation --megabytes 6 --shape chat --turns 4 400

The data is this machine's Python sources, as JSON Lines. Each size is prepared by a fresh process into an empty cache.
The peer is the `tokenizers` library alone, on texts that are already in memory, with its results thrown away.
"""

import argparse
import itertools
import json
import multiprocessing
import resource
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tokenizers

from broadloom.config import load_config
from broadloom.config.hub import model_folder
from broadloom.data import prepare_data
from broadloom.text import load_tokenizer

RECORD_CHARACTERS = 3000
TURN_CHARACTERS = 750
PEER_BYTES = 20_000_000
PEER_BATCH = 1000
ROWS, SEQUENCE_LENGTH = 16, 4096


def texts() -> Iterator[str]:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("**/*.py"))
    for path in itertools.cycle(sources):
        source = path.read_text(errors="replace")
        yield from (source[start : start + RECORD_CHARACTERS] for start in range(0, len(source), RECORD_CHARACTERS))


def records(shape: str, turns: int) -> Iterator[dict]:
    if shape == "text":
        yield from ({"text": text} for text in texts())
    starts = range(0, RECORD_CHARACTERS, TURN_CHARACTERS)
    contents = (text[start : start + TURN_CHARACTERS] for text in texts() for start in starts if text[start:].strip())
    while True:
        roles = itertools.islice(itertools.cycle(("user", "assistant")), turns)
        yield {"messages": [{"role": role, "content": next(contents)} for role in roles]}


def write_data(path: Path, size: int, shape: str, turns: int) -> int:
    """Returns the number of characters to tokenise."""
    characters = 0
    with path.open("w") as file:
        for record in records(shape, turns):
            size -= file.write(json.dumps(record) + "\n")
            characters += len(record.get("text", "")) + sum(len(turn["content"]) for turn in record.get("messages", []))
            if size <= 0:
                break
    return characters


def peer_speeds(model: str, characters: int) -> dict[str, float]:
    """Characters a second, with offsets (which chats need, and is the library's usual call) and without."""
    tokenizer = tokenizers.Tokenizer.from_file(str(model_folder(model) / "tokenizer.json"))
    sample = list(itertools.islice(texts(), characters // RECORD_CHARACTERS))
    speeds = {}
    for name in ("encode_batch", "encode_batch_fast"):
        start = time.perf_counter()
        for first in range(0, len(sample), PEER_BATCH):
            getattr(tokenizer, name)(sample[first : first + PEER_BATCH])
        speeds[name] = sum(map(len, sample)) / (time.perf_counter() - start)
    return speeds


def measure(model: str, path: Path, shape: str, turns: int) -> dict[str, float]:
    length = max(SEQUENCE_LENGTH, turns * TURN_CHARACTERS)
    config = load_config(
        {
            "output": str(path.parent / "unused"),
            "objective": "pretrain" if shape == "text" else "sft",
            "model": {"pretrained": model},
            "data": {"train": str(path), "sequence_length": length, "cache": str(path.parent / "cache")},
            "training": {"steps": 100, "batch_size": ROWS},
        }
    )
    tokenizer = load_tokenizer(config.model)
    start = time.perf_counter()
    data = prepare_data(config, tokenizer)
    prepared = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    for step in range(100):
        data.train.read(step * ROWS, (step + 1) * ROWS)
    return {"seconds": prepared - start, "peak_mib": peak, "read_step_ms": (time.perf_counter() - prepared) * 10}


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[10, 100])
    parser.add_argument("--shape", choices=["text", "chat"], default="text")
    parser.add_argument("--turns", type=int, nargs="+", default=[4], help="in a chat")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    options = parser.parse_args()
    for megabytes, turns in itertools.product(options.megabytes, options.turns):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "data.jsonl"
            characters = write_data(path, int(megabytes * 1e6), options.shape, turns)
            peers = in_fresh_process(peer_speeds, options.model, min(characters, PEER_BYTES))
            result = in_fresh_process(measure, options.model, path, options.shape, turns)
        result["megabytes_per_s"] = megabytes / result["seconds"]
        result |= {f"share_of_{name}": characters / result["seconds"] / speed for name, speed in peers.items()}
        rounded = {name: round(value, 3) for name, value in result.items()}
        print(json.dumps({"shape": options.shape, "megabytes": megabytes, "turns": turns, **rounded}), flush=True)


if __name__ == "__main__":
    main()
