"""What a run checks, says and works out before its first step."""

import json
import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import broadloom
from broadloom.comm.connect import Connection
from broadloom.errors import BroadloomError
from broadloom.model.opening import open_architecture
from broadloom.training.startup import setup
from tests.training.runs import TEMPLATE, train, write_chats

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_run")]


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


def test_bf16_is_refused_on_a_card_without_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(setup, "memory_bytes", lambda _: 2**34)
    config = broadloom.load_config("run.yaml", ["training.precision=bf16"])
    with pytest.raises(BroadloomError, match="the Tesla T4 has no bf16"):
        setup.plan_job(config, open_architecture(config.model, 259), Connection(torch.device("cuda", 0)))
