"""A resumed run takes the rows that it would have taken."""

import json
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import pytest

from broadloom.data import Continuation
from broadloom.errors import BroadloomError
from broadloom.training.startup import inputs
from tests.text.folders import write_folder
from tests.training.runs import TEMPLATE, train, write_chats

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_run")]


def test_more_epochs_take_every_row_after_a_short_last_step():
    records = ({"prompt": "?" * (31 - 2**n), "completion": "!" * 2**n} for n in range(5))  # a row each
    Path("five.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = ["objective=sft", "data.train=five.jsonl", "training.steps=null"]
    for epochs, steps in [(1, 2), (2, 4), (2, 4), (3, 6)]:
        rows = train(*settings, f"training.epochs={epochs}")
        assert (len(rows), sum(row["target_tokens"] for row in rows)) == (steps, epochs * (31 + 5))


def test_a_template_that_writes_the_day_keeps_the_runs_first_day(monkeypatch):
    settings = [*write_chats(), f"model.chat_template={json.dumps(TEMPLATE)}", "optimizer.schedule=constant"]
    train(*settings)
    unbroken = train(*settings, "training.steps=3", output="unbroken")
    monkeypatch.setattr(
        inputs, "date", SimpleNamespace(today=lambda: date(2099, 1, 1), fromisoformat=date.fromisoformat)
    )
    assert train(*settings, "training.steps=3")[-1]["loss"] == unbroken[-1]["loss"]
    assert train(*settings, output="later")[0]["loss"] != unbroken[0]["loss"]


def test_an_older_releases_run_goes_on_where_its_records_are_now_read_differently(monkeypatch, caplog):
    with monkeypatch.context() as older:  # which had no date in its checkpoints, and passed over the reasoning
        older.setattr(Continuation, "save", lambda _, rows: {"rows": rows})
        settings = write_chats()
        train(*settings)
    write_chats("Wool.")
    with pytest.raises(BroadloomError, match="the training rows aren't the same"):
        train(*settings, "training.steps=3")
    write_chats(reasoning_content="Hm")
    assert len(train(*settings, "training.steps=3")) == 3
    assert "began under an older release" in caplog.text
    write_chats(reasoning_content="Other")
    with pytest.raises(BroadloomError, match="the training rows aren't the same"):
        train(*settings, "training.steps=4")


def test_a_run_keeps_a_tokenizer_that_lacked_the_declared_tokens(caplog):
    write_folder(Path("words"))
    train("model.tokenizer=words")
    write_folder(Path("words"), extra_special_tokens=["<new>"])
    assert len(train("model.tokenizer=words", "training.steps=3")) == 3
    assert "goes on without" in caplog.text
