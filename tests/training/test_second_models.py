"""DPO's reference and a teacher, in whole runs."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM

from broadloom.comm.link import emulated_link
from broadloom.errors import BroadloomError
from tests.training.runs import DPO, train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_run")]


@pytest.mark.parametrize("micro_batch_size", [1, 4])
def test_a_pair_that_comes_twice_in_a_step_counts_twice(micro_batch_size):
    Path("pairs.jsonl").write_text("".join(Path("pairs.jsonl").read_text().splitlines(keepends=True)[:2]))
    once = train(*DPO, "training.batch_size=1", output="once")
    repeated = train(*DPO, f"training.micro_batch_size={micro_batch_size}")
    assert repeated[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in repeated] == pytest.approx([row[key] for row in once], rel=1e-4)


def test_a_branch_cannot_give_dpo_a_reference_that_it_never_started_from():
    train(output="base")
    train(*DPO, "model.pretrained=base", output="aligned")
    for source in ("base", "aligned"):
        with pytest.raises(BroadloomError, match="since that is its reference"):
            train(*DPO, "training.steps=3", f"checkpoint.branch_from={source}")
    assert len(train(*DPO, "training.steps=3", "checkpoint.branch_from=aligned", "model.pretrained=base")) == 1


def test_a_reference_left_by_another_model_is_not_used():
    train(*DPO)
    for path in Path("run").iterdir():
        if path.name in ("checkpoints", "model", "metrics.jsonl"):
            path.rename(path.name)
    assert train(*DPO, "model.architecture.initializer_range=0.2")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_a_damaged_reference_is_worked_out_again_from_the_initial_weights(caplog):
    settings = (*DPO, "optimizer.schedule=constant")
    train(*settings)
    (path,) = Path("run/reference").iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    resumed, unbroken = (train(*settings, "training.steps=4", output=output) for output in ("run", "unbroken"))
    assert "is damaged" in caplog.text
    assert [row["loss"] for row in resumed] == [row["loss"] for row in unbroken]


def test_a_teacher_needs_the_students_vocabulary():
    train("model.special_tokens=['<one>']", output="teacher")
    distill = ("objective=distill", "distill.teacher=teacher")
    with pytest.raises(BroadloomError, match="has 260 tokens, and the student 259"):
        train(*distill)
    with pytest.raises(BroadloomError, match="reads token 259 as '<one>'"):
        train(*distill, "model.special_tokens=['<two>']")


@pytest.mark.parametrize(("teachers", "students"), [(400, 260), (260, 400)])
def test_a_teacher_may_be_padded_differently(teachers, students):
    train(f"model.architecture.vocab_size={teachers}", output="teacher")
    train(f"model.architecture.vocab_size={students}", "seed=1", output="student")
    Path("one.jsonl").write_text(json.dumps({"input_ids": (ids := list(range(40, 72)))}))
    settings = ["objective=distill", "distill.teacher=teacher", "model={pretrained: student}", "data.train=one.jsonl"]
    first = train(*settings, "training.batch_size=1")[0]
    teacher, student = (AutoModelForCausalLM.from_pretrained(f"{name}/model") for name in ("teacher", "student"))
    wanted = teacher(torch.tensor([ids])).logits[0, :-1, :260].detach().softmax(-1)
    loss = kl_div(student(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[:, :260], wanted, reduction="batchmean")
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in student.parameters()])
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_a_teacher_too_shallow_for_the_pipeline_is_named():
    train("model.architecture.num_hidden_layers=1", output="teacher")
    settings = ["objective=distill", "distill.teacher=teacher", "parallel={pipeline: 2, stages_per_rank: 2}"]
    with emulated_link(2), pytest.raises(BroadloomError, match=r"distill\.teacher: .*can't fill 4 stages"):
        train(*settings)
