"""Data for the benchmarks, made without a network. Its real text is the source of Python's library and torch."""

import fcntl
import functools
import importlib.util
import itertools
import json
import random
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from broadloom.data.cache import Cache

END = "<|endoftext|>"
VOCABULARY = 16_384
LONGEST_FILE = 200_000  # characters; longer files are mostly generated tables


def made_once(name: str, write: Callable[[Path], object]) -> str:
    """The path of a file or folder in the token cache, which `write` makes if it isn't there."""
    path = Cache(None).folder / "benchmarks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # several benchmarks may start at once
        if not path.exists():
            partial = path.with_name(f"partial-{name}")
            write(partial)
            partial.rename(path)
    return str(path)


def tokenizer() -> str:
    """A folder with a byte-level BPE tokenizer, trained on the text."""

    def write(folder: Path) -> None:
        bpe = Tokenizer(models.BPE())
        bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=VOCABULARY, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
        )
        bpe.train_from_iterator(_sources()[::8], trainer)
        folder.mkdir(exist_ok=True)
        bpe.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))

    return made_once("tokenizer", write)


def training_text() -> str:
    return _records("training.jsonl", lambda: ({"text": text} for i, text in enumerate(_sources()) if i % 50))


def validation_text() -> str:
    return _records("validation.jsonl", lambda: ({"text": text} for text in _sources()[::50]))


def full_rows(length: int, count: int = 256) -> str:
    """Documents that each fill a row, of random tokens whose frequencies fall off as in real text."""
    uniform = np.random.default_rng(0).random((count, length))
    rows = (VOCABULARY**uniform).astype(np.int64) - 1
    return _records(f"rows-{count}x{length}.jsonl", lambda: ({"input_ids": row.tolist()} for row in rows))


def chats() -> str:
    """Chats of 100 to 2,000 tokens, of which a third are the user's."""
    return _records("chats.jsonl", lambda: ({"messages": _turns(*parts)} for parts in _passages([1, 2], 2000)))


def preferences() -> str:
    """A prompt and two answers, which makes two chats like those above."""
    fields = ("prompt", "chosen", "rejected")

    def records() -> Iterator[dict]:
        for prompt, *answers in _passages([1, 2, 2], 120):
            turns = [_turns(prompt, answer) for answer in answers]
            yield dict(zip(fields, [turns[0][:1], turns[0][1:], turns[1][1:]], strict=True))

    return _records("preferences.jsonl", records)


def _turns(question: str, answer: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _passages(thirds: list[int], count: int) -> Iterator[list[str]]:
    """Consecutive stretches of the text, each so many thirds of a random length."""
    bpe, draw = Tokenizer.from_file(f"{tokenizer()}/tokenizer.json"), random.Random(0)
    tokens = [token for text in bpe.encode_batch_fast(_sources()[:1200]) for token in text.ids]
    for _ in range(count):
        third, start = draw.randint(100, 1980) // 3, draw.randrange(len(tokens) - 4000)
        bounds = start + third * np.cumsum([0, *thirds])
        yield [bpe.decode(tokens[first:end]) for first, end in itertools.pairwise(bounds)]


def _records(name: str, records: Callable[[], Iterable[dict]]) -> str:
    return made_once(name, lambda path: path.write_text("".join(json.dumps(record) + "\n" for record in records())))


def installed_sources() -> list[str]:
    """A larger text: every package that is installed."""
    return _read(Path(sysconfig.get_path("purelib")).rglob("*.py"))


@functools.cache
def _sources() -> list[str]:
    library, torch = Path(sysconfig.get_path("stdlib")), importlib.util.find_spec("torch")
    assert torch is not None and torch.origin is not None
    files = [path for path in library.rglob("*.py") if not {"site-packages", "test"} & set(path.parts)]
    return _read([*files, *Path(torch.origin).parent.rglob("*.py")])


def _read(files: Iterable[Path]) -> list[str]:
    texts = [path.read_text(errors="replace") for path in sorted(files)]
    texts = [text for text in dict.fromkeys(texts) if 200 < len(text) < LONGEST_FILE]
    random.Random(0).shuffle(texts)
    return texts
