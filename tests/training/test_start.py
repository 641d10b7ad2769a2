"""What a run checks, says and works out before its first step."""

import json
import logging
import math
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM

import broadloom
from broadloom.comm.connect import Connection
from broadloom.comm.link import emulated_link
from broadloom.data import Continuation
from broadloom.errors import BroadloomError
from broadloom.model.opening import open_architecture
from broadloom.training.evaluation import evaluate
from broadloom.training.startup import inputs, setup
from tests.commands import write_small_run
from tests.text.folders import write_folder

pytestmark = pytest.mark.slow

DPO = ["objective=dpo", "data.train=pairs.jsonl", "data.sequence_length=64"]
TEMPLATE = "{{ strftime_now('%Y') }}{% for turn in messages %}{{ turn.content }}<|im_end|>{% endfor %}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("broadloom"), "propagate", True)
    caplog.set_level(logging.INFO, "broadloom")
    write_small_run(tmp_path)
    pairs = ({"prompt": f"{n} + 1 =", "chosen": f" {n + 1}", "rejected": f" {n}!"} for n in range(30))
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def train(*overrides, output="run"):
    broadloom.train("run.yaml", ["training.steps=2", f"output={output}", *overrides])
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.freeze=[model.layer.0]", "matches no weight"),
        ("model.freeze=['*']", "leaves no weight to train"),
        ("model.lora={targets: [query]}", "no linear layer 'query'. Choose from q_proj"),
        ("model.lora={layers: [2]}", "no layer 2"),
        ("model.lora={targets: []}", "model.lora.targets: is empty"),
        ("parallel.tensor=2", "parallel"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_is_written(override, message):
    with pytest.raises(BroadloomError, match=message):
        train(override)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "plain torch ops; attention by plain torch"),
        (["model.sparse_attention={block: 16, stride: 4}"], "leave part of the past unread"),
        (["model.architecture.max_position_embeddings=16"], "declares 16 positions"),
        (["optimizer.warmup_steps=5"], "before its warm-up"),
        (["model.lora={rank: 2}", "model.special_tokens=['<new>']"], "train_embeddings"),
    ],
)
def test_notices(overrides, message, caplog):
    train(*overrides)
    assert message in caplog.text
    assert any(record.levelno == logging.WARNING for record in caplog.records) == bool(overrides)


def test_more_epochs_take_every_row_after_a_short_last_step():
    records = ({"prompt": "?" * (31 - 2**n), "completion": "!" * 2**n} for n in range(5))  # a row each
    Path("five.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = ["objective=sft", "data.train=five.jsonl", "training.steps=null"]
    for epochs, steps in [(1, 2), (2, 4), (2, 4), (3, 6)]:
        rows = train(*settings, f"training.epochs={epochs}")
        assert (len(rows), sum(row["target_tokens"] for row in rows)) == (steps, epochs * (31 + 5))


def write_chats(answer="Flax.", **keys):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer, **keys}]
    Path("chats.jsonl").write_text(json.dumps({"messages": turns * 2}))
    return ["objective=sft", "data.train=chats.jsonl", "data.sequence_length=128", "training.batch_size=1"]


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


def test_lora_names_a_token_that_the_model_never_learnt(caplog):
    train(output="base")
    settings = [*write_chats(), "model={pretrained: base/model, lora: {rank: 2}}"]
    train(*settings, output="sound")
    assert "train_embeddings" not in caplog.text
    train(*settings, f"model.chat_template={json.dumps(TEMPLATE)}", output="other-end")
    assert "Turns end with <|im_end|>" in caplog.text
    weights = load_file("base/model/model.safetensors")
    weights["model.embed_tokens.weight"][258] = 0
    save_file(weights, "base/model/model.safetensors")
    train(*settings)
    assert "Chats need <|im_end|>, which this model has never learnt" in caplog.text


def test_a_flag_that_ties_the_head_cannot_discard_one_of_its_own():
    train()
    config = Path("run/model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    with pytest.raises(BroadloomError, match=r"a head of its own.*tie_word_embeddings"):
        evaluate("run/model", "corpus.jsonl")


def test_each_validation_set_scores_as_eval_does():
    texts = {"a.txt": "one times one is one. " * 9, "b.txt": "Nothing like the training data."}
    for name, text in texts.items():
        Path(name).write_text(text)
    last = train("data.validation=[a.txt, b.txt]")[-1]
    scores = {name: evaluate("run", name, sequence_length=32) for name in texts}
    for name, score in scores.items():
        assert last[f"validation_loss/{name}"] == pytest.approx(score.loss, rel=1e-5)
        assert score.target_tokens == len(texts[name])
    rounded = evaluate("run", "b.txt", sequence_length=32, precision="bf16")
    assert 0 < abs(rounded.loss / scores["b.txt"].loss - 1) < 2**-7
    assert last["validation_loss"] == pytest.approx(sum(score.loss for score in scores.values()) / 2, rel=1e-5)


def test_given_ids_are_held_to_the_models_vocabulary_and_not_the_tokenizers(caplog):
    np.arange(300, dtype="<u2").tofile("ids.bin")
    train("data.train=ids.bin", "model.architecture.vocab_size=300", output="wide")
    assert "token 299, which the tokenizer lacks" in caplog.text
    assert evaluate("wide", "ids.bin").target_tokens == 298
    assert len(train("data.train=ids.bin", "model={pretrained: wide}")) == 2
    Path("ids.jsonl").write_text(json.dumps({"input_ids": [1, 300, 2]}))
    with pytest.raises(BroadloomError, match="has token 300"):
        evaluate("wide", "ids.jsonl")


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


def test_bf16_is_refused_on_a_card_without_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(setup, "memory_bytes", lambda _: 2**34)
    config = broadloom.load_config("run.yaml", ["training.precision=bf16"])
    with pytest.raises(BroadloomError, match="the Tesla T4 has no bf16"):
        setup.plan_job(config, open_architecture(config.model, 259), Connection(torch.device("cuda", 0)))
