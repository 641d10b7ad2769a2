import json
import logging
from pathlib import Path

import pytest

from tests.commands import write_small_run


@pytest.fixture
def small_run(tmp_path, monkeypatch, caplog):
    """The working folder has run.yaml, its data, and preference pairs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("broadloom"), "propagate", True)
    caplog.set_level(logging.INFO, "broadloom")
    write_small_run(tmp_path)
    pairs = ({"prompt": f"{n} + 1 =", "chosen": f" {n + 1}", "rejected": f" {n}!"} for n in range(30))
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
