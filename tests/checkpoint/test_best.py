"""A run that overfits: its best checkpoint, its patience, and the card of its export."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard

from broadloom import BroadloomError
from broadloom.checkpoint import export
from broadloom.training.evaluation import evaluate
from tests.checkpoint.runs import assert_same_run, contents, metric, rewind, saved_steps, train, write_data
from tests.data.fixtures import write_lines


def overfit(folder, *overrides):
    data = write_lines(folder.parent / "few.jsonl", [{"text": "abc de bad cab e dd ace"}])
    settings = [f"data.train={data}", f"data.validation={write_data(folder.parent / 'others.jsonl')}"]
    settings += ["training.steps=100", "training.evaluate_every=2", "training.patience=3", "optimizer.lr=0.03"]
    return train(folder, *settings, "checkpoint={every: 7, keep: 1, export: best}", *overrides)


def losses(run):
    return {step: loss for step, loss in enumerate(metric(run, "validation_loss"), 1) if loss}


@pytest.fixture(scope="module")
def overfitted(tmp_path_factory):
    return overfit(tmp_path_factory.mktemp("overfitted") / "run")


@pytest.mark.slow
def test_the_run_stops_by_itself_and_exports_its_best_step(overfitted):
    seen = losses(overfitted)
    best, last = min(seen, key=seen.get), max(seen)
    assert 2 < best == last - 3 * 2 and best % 7 and saved_steps(overfitted) == [best, last]
    assert json.loads((overfitted / "model/broadloom.json").read_text())["step"] == best
    for model in (overfitted / "model", overfitted):
        score = evaluate(str(model), str(overfitted.parent / "others.jsonl"), sequence_length=24)
        assert score.loss == pytest.approx(seen[best], rel=1e-5)


@pytest.mark.slow
def test_it_stays_finished_until_it_is_given_more_patience(overfitted, log):
    run = shutil.copytree(overfitted, overfitted.with_name("again"))
    before = contents(run)
    assert contents(overfit(run)) == before and "Raise training.patience" in log.text
    assert max(losses(overfit(run, "training.patience=4"))) == max(losses(overfitted)) + 2


@pytest.mark.slow
def test_patience_outlives_a_resume_even_if_the_data_has_moved(overfitted, tmp_path):
    run = rewind(shutil.copytree(overfitted, tmp_path / "resumed"), saved_steps(overfitted)[0])
    for _ in range(3):
        overfit(run, "training.time_limit_minutes=1e-9")
    assert_same_run(overfit(run), overfitted)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["training.patience=2"], "Give training.evaluate_every"),
        (["checkpoint.export=best", "training.evaluate_every=2"], "checkpoint.export: needs a validation loss"),
        (["checkpoint={export: best, keep_best: false}", "training.evaluate_every=2"], "Leave checkpoint.keep_best on"),
        (["optimizer={warmup_steps: 2, warmup_ratio: 0.1}"], "warmup_steps is given too"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, overrides, message):
    with pytest.raises(BroadloomError, match=message):
        train(tmp_path / "run", *overrides)


@pytest.mark.slow
def test_the_card_is_one_that_the_hub_reads_and_holds_no_path(overfitted):
    card = ModelCard.load(overfitted / "model/README.md")
    assert (card.data.library_name, card.data.tags) == ("transformers", ["broadloom", "pretrain"])
    assert f"validation_loss: {min(losses(overfitted).values())}" in card.text and "hf upload" in card.text
    assert "few.jsonl" in card.text and str(overfitted.parent) not in card.content


def test_a_card_is_replaced_until_it_is_edited(unbroken, tmp_path):
    card = tmp_path / "README.md"
    export(unbroken / "checkpoints/step-000002", tmp_path)
    export(unbroken, tmp_path)
    assert "after step 4" in card.read_text()
    card.write_text(edited := card.read_text().replace("A model trained", "My model, trained"))
    export(unbroken / "checkpoints/step-000002", tmp_path)
    assert card.read_text() == edited
