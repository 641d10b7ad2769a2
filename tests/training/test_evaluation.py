"""Scoring, in a run and with `broadloom eval`."""

import json
from pathlib import Path

import numpy as np
import pytest

from broadloom.errors import BroadloomError
from broadloom.training.evaluation import evaluate
from tests.training.runs import train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_run")]


def test_a_flag_that_ties_the_head_cannot_discard_one_of_its_own():
    train()
    config = Path("run/model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    with pytest.raises(BroadloomError, match=r"a head of its own.*tie_word_embeddings"):
        evaluate("run/model", "corpus.jsonl")


def test_each_validation_set_scores_as_eval_does():
    texts = {"a.txt": "one times one is one. " * 9, "b.txt": "Nothing like the training data."}
    for name, text in texts.items():
        Path(name).write_text(text)
    last = train("data.validation=[a.txt, b.txt]")[-1]
    scores = {name: evaluate("run", name, sequence_length=32) for name in texts}
    for name, score in scores.items():
        assert last[f"validation_loss/{name}"] == pytest.approx(score.loss, rel=1e-5)
        assert score.target_tokens == len(texts[name])
    rounded = evaluate("run", "b.txt", sequence_length=32, precision="bf16")
    assert 0 < abs(rounded.loss / scores["b.txt"].loss - 1) < 2**-7
    assert last["validation_loss"] == pytest.approx(sum(score.loss for score in scores.values()) / 2, rel=1e-5)


def test_given_ids_are_held_to_the_models_vocabulary_and_not_the_tokenizers(caplog):
    np.arange(300, dtype="<u2").tofile("ids.bin")
    train("data.train=ids.bin", "model.architecture.vocab_size=300", output="wide")
    assert "token 299, which the tokenizer lacks" in caplog.text
    assert evaluate("wide", "ids.bin").target_tokens == 298
    assert len(train("data.train=ids.bin", "model={pretrained: wide}")) == 2
    Path("ids.jsonl").write_text(json.dumps({"input_ids": [1, 300, 2]}))
    with pytest.raises(BroadloomError, match="has token 300"):
        evaluate("wide", "ids.jsonl")
