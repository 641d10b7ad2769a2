import bz2
import csv
import gzip
import io
import json
import lzma
import re
from datetime import date

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from broadloom.data.readers import decoding, json_values
from broadloom.errors import BroadloomError
from tests.data.fixtures import prepare, prepare_records, texts_of, write_lines, write_texts

TEXTS = ["NA", "007", 'a "quoted", café', "two\nlines", "line\u2028separator\x85", "1e3"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = [json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in RECORDS]
JSONL = b"".join(LINES)
BOM = b"\xef\xbb\xbf"


def table(delimiter=",", header=("id", "text")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *enumerate(TEXTS)])
    return text.getvalue().encode()


def columns(open_writer, records=RECORDS):
    sink, content = io.BytesIO(), pyarrow.Table.from_pylist(records)
    with open_writer(sink, content.schema) as writer:
        writer.write_table(content, 2)
    return sink.getvalue()


FILES = {
    "plain.jsonl": JSONL,
    "windows.jsonl": BOM + JSONL.replace(b"\n", b"\r\n\r\n"),
    "joined.JSONL": b"".join(BOM + line for line in LINES).rstrip(),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "array.jsonl": json.dumps(RECORDS).encode(),
    "lines.json": JSONL,
    "members.jsonl.gz": b"".join(map(gzip.compress, LINES)),
    "frames.jsonl.zst": b"".join(map(zstandard.compress, LINES)),
    "a.jsonl.bz2": bz2.compress(JSONL),
    "a.jsonl.xz": lzma.compress(JSONL),
    "plain.csv": table(),
    "excel.csv": BOM + b"sep=;\r\n" + table(";", ("ID", " Text")) + b";\r\n",
    "titled.csv.gz": gzip.compress(b"My export,\n\n" + table()),
    "single.csv": b'Export\n""\n' + re.sub(rb"(?m)^(id|\d),", b"", table()),
    "spaced.csv": re.sub(rb"(?m)^(id|\d),", rb"\1, ", table()),
    "plain.tsv": table("\t"),
    "a.parquet": columns(pyarrow.parquet.ParquetWriter),
    "stream.arrow": columns(pyarrow.ipc.new_stream),
    "file.arrow": columns(pyarrow.ipc.new_file),
}


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert texts_of(prepare(tmp_path / name).train_once) == TEXTS


@pytest.mark.parametrize("block", range(1, 8))
def test_json_is_the_same_wherever_the_buffer_ends(tmp_path, monkeypatch, block):
    monkeypatch.setattr(json_values, "BLOCK", block)
    records = [{"a": [-1.5e-10, True, None, "\U0001f600"], **record} for record in RECORDS]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    assert texts_of(prepare(tmp_path / "a.json", cache=tmp_path).train_once) == TEXTS


UNQUOTED = b'id\ttext\n1\t"It was late\n2\tsecond row\n3\tthe board is 12"\n4\tlast\n'
FAULTS = {
    "broken.jsonl": (LINES[0] + b'\n{"text": "cut\n' + LINES[1], "line 3 isn't valid JSON"),
    "open.jsonl": (LINES[0] + b'{"text": "a"\n' + LINES[1], "line 2 isn't valid JSON"),
    "broken.json": (b'[\n{"text": "a"},\n{"text":\n oops}]', "line 3 isn't valid JSON.* on line 4"),
    "cut.json": (b'[\n{"text": "a"}\n', "line 3 .* cut off"),
    "cut.jsonl.gz": (gzip.compress(JSONL)[:-5], "cut off"),
    "cut.jsonl.zst": (zstandard.compress(JSONL) + zstandard.compress(JSONL)[:-5], "cut off"),
    "cut.txt.xz": (lzma.compress(JSONL)[:-5], "cut off"),
    "cut.parquet": (FILES["a.parquet"][:-5], "cut off"),
    "cut.arrow": (FILES["stream.arrow"][:-20], "cut off"),
    "empty.txt": (b" \n", "the file is empty"),
    "empty.jsonl": (b"", "the file is empty"),
    "header.csv": (b"text\n", "the file is empty"),
    "latin.txt": (b"one\ntwo\ncaf\xe9\n", "line 3 .* `encoding`"),
    "wide.jsonl": (JSONL.decode().encode("utf-16"), "line 1 .* `encoding`"),
    "half.jsonl": (LINES[0] + b'{"text": "\\ud83d"}', "line 2: .* half of a character"),
    "renamed.jsonl": (b'{"id": "1", "content": "some words"}', "line 1: .*fields: {text: content}"),
    "missing.jsonl": (LINES[0] + b'{"txt": "a"}', "line 2: the record has no `text`"),
    "list.jsonl": (b'{"text": ["a"]}', "line 1: `text` must be text"),
    "strings.json": (b'["a"]', "line 1: a record must be an object"),
    "deep.jsonl": (b'{"text": ' + b"[" * 100_000, "line 1: .* nested"),
    "digits.jsonl": (b'{"text": ' + b"1" * 10_000 + b"}", "line 1: a number"),
    "shifted.jsonl": (b'{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}', "line 1: .* unshifted"),
    "fractions.jsonl": (b'{"input_ids": [1, 2.5]}', "line 1: .* whole numbers"),
    "ragged.csv": (b"id,text\n1,a\n2,b, and c\n", "line 3 has 3 cells"),
    "quote.csv": (b'text\na\n"b\nc\n', "line 3 .* double quote"),
    "unquoted.tsv": (UNQUOTED, "line 2 .* rows of their own.* `quoted: false`"),
    "keyword.csv": (b"name,kind\nWhat type is a str,text\nb,c\n", "line 2: the record's fields are `name`, `kind`"),
    "twice.csv": (b"text,text\na,b\n", "two columns"),
    "data.pkl": (b"\x80\x04.", "aren't read"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_file_gets_its_cause_and_place(tmp_path, name):
    content, message = FAULTS[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BroadloomError, match=f"{name}.*{message}"):
        prepare(tmp_path / name)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl.zst", b'{"text": "'), ("a.csv.zst", b"text\n")])
def test_a_huge_record_is_refused_without_being_read_whole(tmp_path, monkeypatch, name, start):
    for module in (decoding, json_values):
        monkeypatch.setattr(module, "LARGEST_RECORD", 2**20)
    terabyte = zstandard.compress(start) + zstandard.compress(b"a" * 2**27) * 2**13
    (tmp_path / name).write_bytes(terabyte)
    with pytest.raises(BroadloomError, match=r"line \d.* over the limit"):
        prepare(tmp_path / name)


def test_a_source_says_whether_its_table_is_quoted(tmp_path):
    (tmp_path / "a.tsv").write_bytes(UNQUOTED)
    texts = {way: texts_of(prepare({"path": tmp_path / "a.tsv", "quoted": way}).train_once) for way in (False, True)}
    assert texts[False] == ['"It was late', "second row", 'the board is 12"', "last"]
    assert texts[True] == ["It was late\n2\tsecond row\n3\tthe board is 12", "last"]


def test_a_column_of_dates_is_named_as_unused(tmp_path):
    (tmp_path / "a.parquet").write_bytes(columns(pyarrow.parquet.ParquetWriter, [{"text": "a", "seen": date.today()}]))
    assert list(prepare(tmp_path / "a.parquet").train_sources[0].findings.unused) == ["seen"]


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    write_texts(tmp_path / "train.jsonl", TEXTS)
    with pytest.raises(BroadloomError, match=r"trian\.jsonl: no such file.*Did you mean train\.jsonl"):
        prepare(tmp_path / "trian.jsonl")


def test_an_encoding_and_a_nested_field_can_be_named(tmp_path):
    (tmp_path / "a.jsonl").write_bytes('{"pages": [{"body": "café"}]}'.encode("utf-16"))
    source = {"path": tmp_path / "a.jsonl", "encoding": "utf-16", "fields": {"text": "pages.0.body"}}
    assert texts_of(prepare(source).train_once) == ["café"]


def test_records_inside_a_wrapper_are_reached_by_the_mapping_that_the_error_gives(tmp_path):
    path = write_lines(tmp_path / "a.json", [{"version": 1, "data": RECORDS}])
    with pytest.raises(BroadloomError, match=re.escape("fields: {text: data.*.text}")):
        prepare(path)
    assert texts_of(prepare({"path": path, "fields": {"text": "data.*.text"}}).train_once) == TEXTS


def test_json_lines_under_another_name_are_pointed_out(tmp_path, caplog):
    prepare(write_lines(tmp_path / "a.jsonl.txt", RECORDS))
    assert "looks like JSON Lines" in caplog.text


def test_a_folder_of_text_is_a_document_for_each_file(tmp_path):
    files = {"b.py": b"two", "a/c.txt": BOM + b"one\r\n", "c.pyc": b"\0\1", "d.py": b"", ".git/e": b"hidden"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    data = prepare(tmp_path)
    assert texts_of(data.train_once) == ["one\n", "two"]
    assert data.train_sources[0].findings.dropped["the file is empty"].first.endswith("d.py")


@pytest.mark.parametrize("pattern", ["", "*.jsonl", "**"])
def test_shards_are_read_in_order_without_the_notes_beside_them(tmp_path, pattern):
    for number in (1, 0, 2):
        write_lines(tmp_path / f"part-{number}.jsonl", RECORDS[2 * number : 2 * number + 2])
    (tmp_path / "README.md").write_text("About this data")
    assert texts_of(prepare(tmp_path / pattern).train_once) == TEXTS


def test_saved_and_hub_data_sets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "downloads")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    splits = {"train": datasets.Dataset.from_list(RECORDS), "test": datasets.Dataset.from_list(RECORDS[:2])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    assert texts_of(prepare(tmp_path / "saved").train_once) == TEXTS
    assert texts_of(prepare({"path": tmp_path / "saved", "split": "test"}).train_once) == TEXTS[:2]
    with pytest.raises(BroadloomError, match="one of: test, train"):
        prepare({"path": tmp_path / "saved", "split": "dev"})

    (tmp_path / "repository").mkdir()
    write_lines(tmp_path / "repository" / "test.jsonl", RECORDS)
    assert texts_of(prepare({"path": f"hf:{tmp_path}/repository", "split": "test"}).train_once) == TEXTS
    for part, texts in (("test[:1]", TEXTS[:1]), ("test[50%:]", TEXTS[round(len(TEXTS) / 2) :])):
        assert texts_of(prepare({"path": f"hf:{tmp_path}/repository", "split": part}).train_once) == texts
    with pytest.raises(BroadloomError, match="`split`"):
        prepare(f"hf:{tmp_path}/repository")


def test_keys_that_a_kind_of_source_has_no_use_for_are_named(tmp_path, caplog):
    lines, table = write_lines(tmp_path / "a.jsonl", [{"text": "a"}]), tmp_path / "a.csv"
    table.write_text("text\na\n")
    prepare([{"path": table, "quoted": False}, {"path": lines, "encoding": "cp1252"}])
    assert "no effect" not in caplog.text
    (tmp_path / "a.bin").write_bytes(b"a\0\0\1")
    idle = [("quoted", True, lines), ("encoding", "utf-16", tmp_path / "a.bin"), ("split", "test", "random")]
    for key, value, path in idle:
        prepare({"path": path, key: value, "limit": 1 if path == "random" else None})
        assert f"{path}: `{key}` has no effect" in caplog.text
    prepare_records([{"text": "a"}], "pretrain", subset="news")
    assert "`subset` has no effect on rows in memory" in caplog.text
