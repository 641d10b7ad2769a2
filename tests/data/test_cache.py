import errno
import json
import os
import signal
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest

from broadloom.cli.cache import clear, list_entries
from broadloom.data import cache, prepare_data
from broadloom.data.tokens import corpus, store
from broadloom.errors import BroadloomError
from tests.commands import Job
from tests.data.fixtures import (
    BYTES,
    SHORT,
    config_for,
    marked,
    prepare,
    texts_of,
    with_template,
    write_lines,
    write_texts,
)
from tests.text.folders import load, write_folder


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BROADLOOM_CACHE", str(tmp_path / "cache"))


def tokenises(path, objective="pretrain", tokenizer=BYTES, **settings):
    reports = []
    prepare_data(config_for(path, objective, **settings), tokenizer, lambda *report: reports.append(report))
    return bool(reports)


def test_only_a_change_that_matters_tokenises_again(tmp_path):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": chat, "other": chat * 2}])
    tokenizer = load(write_folder(tmp_path / "one", template="chatml"))
    assert tokenises(path, "sft", tokenizer)
    assert not tokenises(path.rename(tmp_path / "b.jsonl"), "sft", tokenizer, length=100, seed=1)
    path = tmp_path / "b.jsonl"
    assert tokenises({"path": path, "fields": {"messages": "other"}}, "sft", tokenizer)
    assert tokenises(path, "sft", load(write_folder(tmp_path / "two")))
    assert tokenises(path, "sft", BYTES)


@pytest.mark.parametrize("slack", [0, cache.TIMESTAMP_SLACK_SECONDS])
def test_new_content_of_the_same_size_and_date_is_noticed(tmp_path, monkeypatch, slack):
    monkeypatch.setattr(cache, "TIMESTAMP_SLACK_SECONDS", slack)
    fingerprints = set()
    for text in ("old", "new"):
        os.utime(write_texts(tmp_path / "a.jsonl", [text]), (0, 0))
        rows = prepare(tmp_path / "a.jsonl").train_once
        fingerprints.add(rows.fingerprint)
        assert texts_of(rows) == [text]
        time.sleep(0.02)  # a tick of the file system's clock
    assert len(fingerprints) == 2


def test_a_damaged_entry_is_made_again(tmp_path, caplog):
    path = write_texts(tmp_path / "a.jsonl", ["some text"])
    prepare(path)
    os.truncate(next(tmp_path.glob("cache/tokens/*/tokens.bin")), 4)
    assert texts_of(prepare(path).train_once) == ["some text"]
    assert "damaged" in caplog.text


def test_nodes_whose_locks_are_local_both_get_a_whole_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_locked", lambda folder: nullcontext(folder.parent.mkdir(exist_ok=True)))
    shared = cache.Cache(tmp_path)

    def overtaken(draft):
        (draft / "first").write_text("a")
        results.append(shared.entry("tokens", "key", lambda other: {"kept": (draft / "first").exists()}))
        (draft / "second").write_text("b")
        return {}

    results = []
    results.append(shared.entry("tokens", "key", overtaken))
    assert results[0] == results[1] and results[0][1]["kept"]
    assert list((tmp_path / "tokens").iterdir()) == [results[0][0]]


def test_entries_are_listed_and_cleared_unless_a_run_uses_them(tmp_path, capsys):
    data = [prepare(write_texts(tmp_path / name, [name])) for name in ("a.jsonl", "bb.jsonl")]
    (tmp_path / "cache/tokens/notes").mkdir()

    def listed():
        capsys.readouterr()
        list_entries(as_json=True)
        entries = json.loads(capsys.readouterr().out)["entries"]
        return sorted((Path(entry["source"]).name, entry["tokens"]) for entry in entries if entry["kind"] == "tokens")

    assert listed() == [("a.jsonl", 8), ("bb.jsonl", 9)]
    with pytest.raises(BroadloomError, match="A run is using the cache"):
        clear()
    data.clear()
    clear(tmp_path / "cache", source="bb.jsonl")
    assert listed() == [("a.jsonl", 8)]
    assert (tmp_path / "cache/tokens/notes").exists()


def test_a_template_that_writes_the_day_gives_the_same_rows_for_the_same_day(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"instruction": "a", "output": "b"}])
    tokenizer = with_template("{{ strftime_now('%d %b %Y') }} " + SHORT)
    for date, expected in [("2024-02-29", "29 Feb 2024"), (None, time.strftime("%d %b %Y"))]:
        assert marked(prepare(path, "sft", tokenizer, date=date)) == [f"{expected} user:a$assistant:«b$»"]


def test_a_full_disk_is_reported_and_leaves_nothing(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(store.ShardWriter, "_write", fail)
    with pytest.raises(BroadloomError, match=r"No space left.*data\.cache"):
        prepare(write_texts(tmp_path / "a.jsonl", ["some text"]))
    assert not list(tmp_path.glob("cache/tokens/*/"))


def test_a_file_that_grows_meanwhile_is_not_cached(tmp_path):
    path = write_texts(tmp_path / "a.jsonl", ["some text"])
    with pytest.raises(BroadloomError, match="changed while"):
        prepare_data(config_for(path), BYTES, lambda *_: write_texts(path, ["some", "more"]))
    assert texts_of(prepare(path).train_once) == ["some", "more"]


def prepare_up_to(folder, allowed_bytes):
    """Prints each shard that it tokenises, and stalls inside the first that ends past `allowed_bytes`."""

    def report(_, done, total):
        print(f"tokenised {done}", flush=True)
        while done > allowed_bytes:
            time.sleep(0.01)

    corpus.SHARD_BYTES = 1
    print("asking", flush=True)
    print(texts_of(prepare_data(config_for(folder / "*.txt"), BYTES, report).train_once), flush=True)


def test_waiting_processes_take_over_from_a_killed_one_and_do_each_shard_once(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(name)
    with ExitStack() as jobs:
        first = jobs.enter_context(Job(prepare_up_to, tmp_path, 1))
        first.wait_until(lambda: "tokenised 2" in first.stdout)
        others = [jobs.enter_context(Job(prepare_up_to, tmp_path, 3)) for _ in range(3)]
        for job in others:
            job.wait_until(lambda job=job: "asking" in job.stdout)
        os.kill(first.process.pid, signal.SIGKILL)
        lines = [line for job in others for line in job.wait().stdout.splitlines()]
    assert sorted(lines) == ["['a', 'b', 'c']"] * 3 + ["asking"] * 3 + ["tokenised 2", "tokenised 3"]
    assert not list(tmp_path.glob("cache/*/*.partial"))
