import base64
import contextlib
import json
import re
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broadloom.attention import LocalStride
from broadloom.config import load_config
from broadloom.errors import BroadloomError
from broadloom.report.curves import MAX_POINTS, read_metrics, thin
from broadloom.report.page import write_report
from tests.commands import run, write_small_run
from tests.report.browser import find_chromium, open_browser

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A sparse run that was restarted on a pipeline, and a plain one. Both have markup in their names."""
    folder = tmp_path_factory.mktemp("runs")
    write_small_run(folder)
    pattern = "model.sparse_attention={block: 16, local_blocks: 2, stride: 4, sink_blocks: 1, offset: 1}"
    first = ["train", "run.yaml", pattern, "data.sequence_length=160", "training.micro_batch_size=2"]
    with contextlib.chdir(folder):
        run(*first, "training.steps=3")
        run(*first, "training.steps=6", "parallel.pipeline=2", "--ranks", 2)
        sets = json.dumps({f"</script>{MARKUP}": "corpus.jsonl", "other": "corpus.jsonl"})
        run("train", "run.yaml", f"output={MARKUP}", f"data.validation={sets}", "training.evaluate_rows=2")
    return [folder / "run", folder / MARKUP]


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    if not find_chromium():
        pytest.skip("needs Chromium on the PATH, such as from `apt-get install chromium`")
    with open_browser() as browser:
        yield browser


@contextlib.contextmanager
def opened(browser, path):
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(path.as_uri())
    yield page
    assert (requests, complaints) == ([path.as_uri()], [])
    page.close()


def test_the_page_in_a_browser(runs, browser):
    assert run("report", *runs).stdout == f"{runs[0] / 'report.html'}\n"
    with opened(browser, runs[0] / "report.html") as page:
        titles = [canvas.get_attribute("aria-label") for canvas in page.locator("canvas").all()]
        assert titles[:5] == ["Loss", "Validation loss", "Gradient norm", "Learning rate", "Tokens a second"]
        assert page.locator("h1").inner_text() == f"run, {MARKUP}" and page.locator("img").count() == 0
        assert page.locator("#summary tr:nth-child(2) td").all_inner_texts()[-2:] == ["1", "0"]
        assert "parallel.pipeline" in page.locator("#differences").inner_text()
        assert "rank 1 compute" in page.locator(".schedule").first.inner_text()

        loss, readout = page.locator("canvas").first, page.locator("output").first
        box = loss.bounding_box()
        right_edge = {"x": box["width"] - 2, "y": 50}
        loss.hover(position=right_edge)
        shown = re.findall(r"([\d.]+) at step (\d+)", readout.inner_text())
        last = [read_metrics(folder / "metrics.jsonl") for folder in runs]
        assert np.allclose(np.array(shown, float), [(it["loss"][-1], it["step"][-1]) for it in last], rtol=1e-4)

        loss.drag_to(loss, source_position={"x": 55, "y": 50}, target_position={"x": box["width"] / 2, "y": 50})
        loss.hover(position=right_edge)
        assert "at step 12" not in readout.inner_text()
        loss.dblclick(position=right_edge)
        assert "at step 12" in readout.inner_text()

        pictures = {loss.evaluate("canvas => canvas.toDataURL()")}
        for change in (page.locator("#logarithmic").check, lambda: page.select_option("#axis", "tokens")):
            change()
            pictures.add(loss.evaluate("canvas => canvas.toDataURL()"))
        assert len(pictures) == 3


@pytest.mark.parametrize("content", ["", '{"step": 1, "loss": 2, "mfu": null}\n{"step": 2, "lo'])
def test_a_run_that_has_only_just_started(tmp_path, browser, content):
    (tmp_path / "metrics.jsonl").write_text(content)
    with opened(browser, write_report([tmp_path])) as page:
        assert page.locator("canvas").count() == bool(content)


def test_the_drawn_pattern_is_the_one_that_attention_uses(runs, tmp_path):
    html = write_report(runs[:1], tmp_path).read_text()
    pattern = LocalStride.from_config(load_config(runs[0] / "config.yaml").model.sparse_attention)
    drawn = np.zeros((2, 10, 10), bool)
    for head, outline in enumerate(re.findall(r'<path d="([^"]*)"', html)):
        for key, query, length in (map(int, bar) for bar in re.findall(r"M(\d+) (\d+)h1v(\d+)", outline)):
            drawn[head, query : query + length, key] = True
    assert (drawn == pattern.token_mask(160, 2, 2)[:, ::16, ::16].numpy()).all()


def test_a_run_that_was_moved_away_from_its_files(runs, tmp_path):
    moved = shutil.copytree(runs[0], tmp_path / "moved", ignore=shutil.ignore_patterns("checkpoints", "model"))
    assert "KV head 1" in write_report([moved]).read_text()


def test_thinning_keeps_a_spike_in_a_million_steps():
    steps, values = np.arange(1, 10**6 + 1.0), np.ones(10**6)
    values[[123_456, 500_000]] = 50, np.nan
    curve = {name: np.frombuffer(base64.b64decode(text), "<f4") for name, text in thin(steps, steps, values).items()}
    assert len(curve["mean"]) <= MAX_POINTS and curve["step"][-1] == 10**6
    assert curve["high"].max() == 50 and 0 <= curve["step"][curve["high"].argmax()] - 123_457 < 100


@pytest.mark.parametrize(
    "line", ["{", '{"loss": 1}', '{"step": 2, "loss": "high"}', '{"step": ' + "[" * 10**5], ids=range(4)
)
def test_a_broken_line_is_named(tmp_path, line):
    (tmp_path / "metrics.jsonl").write_text(f'{{"step": 1}}\n{line}\n{{"step": 3}}\n')
    with pytest.raises(BroadloomError, match=r"metrics\.jsonl:2"):
        write_report([tmp_path])


def test_wrong_places_are_refused(runs, tmp_path):
    with pytest.raises(BroadloomError, match=r"has no metrics\.jsonl"):
        write_report([tmp_path])
    with pytest.raises(BroadloomError, match=r"ends in \.html"):
        write_report(runs, runs[0] / "metrics.jsonl")


@settings(max_examples=30, deadline=None)
@given(st.sampled_from(["metrics.jsonl", "starts.jsonl", "config.yaml"]), st.integers(0), st.binary(max_size=3))
def test_damage_gives_no_traceback(runs, tmp_path_factory, name, position, junk):
    folder = tmp_path_factory.mktemp("damaged")
    shutil.copytree(runs[0], folder, ignore=shutil.ignore_patterns("checkpoints", "model"), dirs_exist_ok=True)
    content = (folder / name).read_bytes()
    position %= len(content)
    (folder / name).write_bytes(content[:position] + junk + content[position + 1 :])
    with contextlib.suppress(BroadloomError):
        assert write_report([folder]).stat().st_size > 0
