import errno
import os
import signal
import time
from contextlib import ExitStack

import pytest

from broadloom.data import cache, prepare_data
from broadloom.data.tokens import corpus, store
from broadloom.errors import BroadloomError
from tests.commands import Job
from tests.data.fixtures import BYTES, config_for, prepare, texts_of, write_lines, write_texts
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
