"""A run with experts keeps its moving bias and its loads through a resume, and shows the loads."""

import base64
import json
import re
import shutil
import zlib

import numpy as np
import pytest

from broadloom.report.page import write_report
from tests.checkpoint.runs import assert_same_run, metric, rewind, train, weights
from tests.training.harness import GLM

pytestmark = pytest.mark.slow

SETTINGS = *(f"model.architecture.{key}={value}" for key, value in GLM.items()), "checkpoint={every: 1, keep: 4}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("experts") / "run", *SETTINGS)


def loads(folder):
    return [json.loads(line) for line in (folder / "experts.jsonl").read_text().splitlines()]


def test_the_bias_moves_at_every_step_and_resumes(run):
    counts = np.array([row["layers"]["1"] for row in loads(run)])
    moved = 0.001 * np.sign(counts.mean(1, keepdims=True) - counts).sum(0)
    assert weights(run / "model")["model.layers.1.mlp.gate.e_score_correction_bias"] == pytest.approx(moved, abs=1e-7)
    again = train(rewind(shutil.copytree(run, run.with_name("again")), 3), *SETTINGS)
    assert_same_run(again, run)
    assert loads(again) == loads(run) and metric(again, "balance_loss") == metric(run, "balance_loss")


def test_the_report_draws_each_load_and_names_idle_experts(run, tmp_path):
    shutil.copy(run / "metrics.jsonl", tmp_path)
    rows = [{"step": 1, "layers": {"3": [5, 5, 5, 5]}}, {"step": 2, "layers": {"3": [20, 0, 0, 0]}}]
    (tmp_path / "experts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    page = write_report([tmp_path]).read_text()
    png = base64.b64decode(re.search(r'base64,(\S+)" alt="layer 3, idle: 1, 2, 3"', page)[1])
    pixels = np.frombuffer(zlib.decompress(png[png.index(b"IDAT") + 4 :]), np.uint8).reshape(4, 7)[:, 1:]
    assert pixels.tolist() == [[240, 240, 240, 200, 60, 30]] + [[240, 240, 240, 0, 0, 0]] * 3
