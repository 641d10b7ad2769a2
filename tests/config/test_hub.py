import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects

from broadloom import BroadloomError
from broadloom.cli.prepare import prepare
from broadloom.config import hub, jsonfile
from broadloom.config.hub import WEIGHTS_INDEX, model_folder, weight_files
from tests.commands import SMALL_RUN, write_small_run


def test_only_the_weights_of_the_index_are_fetched_and_only_when_asked(tmp_path, monkeypatch):
    asked = []

    def download(name, revision, allow_patterns, **_):
        asked.append((revision, allow_patterns))
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    (tmp_path / WEIGHTS_INDEX).write_text(json.dumps({"weight_map": {"a": "1.safetensors", "b": "1.safetensors"}}))
    assert model_folder("someone/sharded") == tmp_path and asked == [(None, ["*.jinja", "*.json", "tokenizer.model"])]
    model_folder("someone/sharded", weights=True)
    assert asked[1:] == [(tmp_path.name, ["1.safetensors"])]


def test_offline_a_model_is_taken_as_transformers_cached_it(tmp_path, monkeypatch):
    cached, on_the_hub = {"config.json", "tokenizer.json"}, {"original/params.json", "tokenizer.model"}

    def download(name, allow_patterns, **_):
        if missing := list(filter_repo_objects(on_the_hub - cached, allow_patterns=allow_patterns)):
            raise LocalEntryNotFoundError(f"{missing} are missing")
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert model_folder("someone/cached") == tmp_path
    on_the_hub.add("chat_template.jinja")
    with pytest.raises(BroadloomError, match=r"\['chat_template.jinja'\] are missing"):
        model_folder("someone/half-cached")


def test_prepare_fetches_the_weights(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(hub, "_download", lambda name, files, revision=None: asked.append((name, files)) or tmp_path)
    monkeypatch.chdir(tmp_path)
    write_small_run(tmp_path, documents=20)
    (tmp_path / "config.json").write_text(json.dumps(SMALL_RUN["model"]["architecture"] | {"vocab_size": 259}))
    prepare("run.yaml", ["model={pretrained: a/b, tokenizer: bytes}", "objective=distill", "distill.teacher=c/d"])
    assert [name for name, files in asked if files == ("model.safetensors",)] == ["a/b", "c/d"]


def test_a_failed_download_names_the_model_and_the_cause(monkeypatch):
    def download(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(BroadloomError, match=r"someone/offline isn't a folder.*no route"):
        model_folder("someone/offline")


class GatedHub(BaseHTTPRequestHandler):
    """As on the hub, anyone may list a gated model's files, but only a token that was granted access may fetch them."""

    COMMIT, FILE = "a" * 40, b"{}"

    def do_GET(self):
        status, headers, body = 200, {"X-Repo-Commit": self.COMMIT, "ETag": "b" * 40}, self.FILE
        if "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": "config.json", "size": len(body), "oid": "b" * 40}]).encode()
        elif self.path.startswith("/api/"):
            body = json.dumps(
                {"id": "some/gated", "sha": self.COMMIT, "siblings": [{"rfilename": "config.json"}]}
            ).encode()
        elif self.headers["Authorization"] != "Bearer granted":
            status, headers = 403 if self.headers["Authorization"] else 401, {"X-Error-Code": "GatedRepo"}
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def gated_hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        download = partial(huggingface_hub.snapshot_download, endpoint=f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub, "snapshot_download", partial(download, cache_dir=tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no-login"))
        yield
        server.shutdown()


def test_a_gated_model_names_its_page_until_a_token_has_access(gated_hub, monkeypatch):
    for token in ("", "waiting"):
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(BroadloomError, match=r"is gated.*huggingface.co/some/gated.*hf auth login"):
            model_folder("some/gated")
    monkeypatch.setenv("HF_TOKEN", "granted")
    assert (model_folder("some/gated") / "config.json").read_bytes() == GatedHub.FILE


def test_paths_that_hold_no_model(tmp_path):
    (tmp_path / "config.yaml").touch()
    for path, message in ((tmp_path, "no whole checkpoint"), ("config.yaml", "is a file"), ("no", "no such folder")):
        with pytest.raises(BroadloomError, match=message):
            model_folder(tmp_path / path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").touch()
    assert model_folder(tmp_path) == tmp_path / "model"


@pytest.mark.parametrize("file", ["../other.safetensors", "/other.safetensors", "a/../../b.safetensors", "a.bin", 7])
def test_an_index_cannot_point_outside_its_folder(tmp_path, file):
    (tmp_path / WEIGHTS_INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": file}}))
    with pytest.raises(BroadloomError, match=r"lm_head\.weight must lie in"):
        weight_files(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{\r\n"é": 1}\r\n', encoding)
    assert jsonfile.read_json(tmp_path / "a.json") == {"é": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"a": 1\n"b": 2}', r"a\.json:3: isn't valid JSON"),
        (b"[1]", "one JSON object"),
        (b'{"a": "\xe9"}', "isn't valid JSON"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, "nested"),
        (b"[" * 100_000, "isn't valid JSON"),
        (b" " * 200_001, "larger than"),
    ],
    ids=["comma", "list", "latin-1", "deep", "very deep", "large"],
)
def test_bad_json_gets_one_message(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(BroadloomError, match=message):
        jsonfile.read_json(tmp_path / "a.json", max_bytes=200_000)
