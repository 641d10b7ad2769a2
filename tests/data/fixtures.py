"""Small files, and rows taken apart again."""

import json
from functools import cache

import numpy as np

from broadloom.config import load_config
from broadloom.config.schema import ModelConfig
from broadloom.data import IGNORED, prepare_data
from broadloom.data.inspection import row_documents
from broadloom.text import load_tokenizer

BYTES = load_tokenizer(load_config({
    "output": "unused", "model": {"architecture": {"model_type": "llama"}}, "data": {"train": "unused"},
    "training": {"steps": 1},
}).model)  # fmt: skip
END = BYTES.end_token
SHORT = (
    "{% for turn in messages %}{{ turn.role }}:{{ turn.content }}{{ eos_token }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


@cache
def with_template(template):
    return load_tokenizer(ModelConfig(chat_template=template))


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_texts(path, texts):
    return write_lines(path, [{"text": text} for text in texts])


def config_for(train, objective="pretrain", length=64, seed=0, training=None, **data):
    settings = {
        "output": "unused",
        "seed": seed,
        "objective": objective,
        "model": {"architecture": {"model_type": "llama"}},
        "data": {"train": train, "sequence_length": length, **data},
        "training": training or {"epochs": 1},
    }
    if objective == "distill":
        settings["distill"] = {"teacher": "unused"}
    return load_config(json.loads(json.dumps(settings, default=str)))


def prepare(train, objective="pretrain", tokenizer=BYTES, **settings):
    return prepare_data(config_for(train, objective, **settings), tokenizer)


def everything(row_set):
    return row_set.read(0, row_set.length)


def pieces(rows):
    """The (tokens, labels) of every stretch that attention keeps apart, but for padding."""
    starts = np.flatnonzero(rows.positions.ravel() == 0)[1:]
    stretches = zip(np.split(rows.tokens.ravel(), starts), np.split(rows.labels.ravel(), starts), strict=True)
    return [(tokens.tolist(), labels.tolist()) for tokens, labels in stretches if tokens.any()]


def texts_of(row_set, tokenizer=BYTES):
    """The documents of unshuffled rows."""
    tokens = [token for piece, _ in pieces(everything(row_set)) for token in piece]
    text = tokenizer.decode(tokens).removesuffix(tokenizer.decode([tokenizer.end_token]))
    return text.split(tokenizer.decode([tokenizer.end_token]))


def trained(row_set, tokenizer=BYTES):
    """The text of each example's targets, sorted."""
    labels = [[label for label in labels if label != IGNORED] for _, labels in pieces(everything(row_set))]
    return sorted(map(tokenizer.decode, labels))


def marked(data):
    """Each example as `inspect` shows it, with $ for the end token, sorted."""
    rows = everything(data.train_once)
    documents = [document for row in range(len(rows.tokens)) for document in row_documents(rows, row, BYTES)]
    texts = ["".join(f"«{text}»" if is_trained else text for text, is_trained in one) for one in documents]
    return sorted(text.replace("<|endoftext|>", "$") for text in texts)


def prepare_records(records, objective="sft", template=None, length=512, **source):
    config = config_for({"path": "train_data", **source}, objective, length)
    return prepare_data(config, with_template(template), train_data=records)


def shown(records, *arguments, **settings):
    return marked(prepare_records(records, *arguments, **settings))
