"""Mixtures of experts on one rank, against transformers and a plain statement of the balancing."""

from functools import partial

import pytest
import torch
from torch.func import functional_call

from broadloom.errors import ConfigError
from broadloom.model.standalone import Transformer
from broadloom.ops import orthogonalise
from broadloom.spec.huggingface import resolve_architecture
from tests.training.harness import (
    GLM,
    GPT_OSS,
    MIXTURE,
    QWEN3_5,
    VOCABULARY,
    LivelyWeights,
    assert_same_tensors,
    make_config,
    rows_for,
    run_alone,
)
from tests.training.test_against_transformers import check_steps, named, next_token_loss, plain_model

TWO_LAYERS = {"num_hidden_layers": 2}
HYBRID = QWEN3_5 | MIXTURE | TWO_LAYERS | {"shared_expert_intermediate_size": 16}
MODELS = {
    "mixtral": TWO_LAYERS | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 6},
    "qwen3_moe": MIXTURE | TWO_LAYERS | {"mlp_only_layers": [0], "head_dim": 16},
    "glm4_moe": GLM | TWO_LAYERS,
    "gpt_oss": GPT_OSS | TWO_LAYERS | {"head_dim": 16},
    "qwen3_5_moe_text": HYBRID | {"model_type": "qwen3_5_moe_text"},
    "qwen3_next": HYBRID | {"model_type": "qwen3_next"},
}
UNBALANCED = "training.balance_loss=0", "training.balance_bias_rate=0"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", MODELS.values(), ids=MODELS)
def test_a_family_takes_transformers_steps(architecture):
    config = make_config("training.micro_batch_size=2", *UNBALANCED, **architecture)
    check_steps(config)
    ours = Transformer(resolve_architecture(config.model, None), LivelyWeights(), torch.device("cpu"), torch.float32)
    tokens = torch.randint(VOCABULARY, (2, 70), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours(tokens), plain_model(config)(tokens).logits)


def test_frozen_experts_and_a_frozen_router():
    frozen = "model.freeze=['*.0.mlp.experts.*', '*.1.mlp.gate.*', '*.1.mlp.experts.down_proj']"
    check_steps(make_config(frozen, "training.balance_loss=0", **MIXTURE | TWO_LAYERS))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm4_moe", "gpt_oss"])
def test_adapters_on_experts_have_the_gradients_of_merged_weights(family):
    config = make_config("model.lora={rank: 8, alpha: 4, targets: [experts]}", *UNBALANCED, **MODELS[family])
    model, weights = plain_model(make_config(**MODELS[family])), LivelyWeights().state_dict(config)
    adapters = {name: weights.pop(name).requires_grad_() for name in list(weights) if ".lora_" in name}
    for name, stack in named(model).items():
        if stack.ndim == 3:
            product = 0.5 * adapters[f"{name}.lora_B.weight"] @ adapters[f"{name}.lora_A.weight"]
            weights[name] = weights[name] + (product.mT if family == "gpt_oss" else product)
    documents = [document for row in range(4) for document in rows_for(config).documents(row)]
    next_token_loss(config)(partial(functional_call, model, weights), documents)["loss"].backward()
    assert_same_tensors(run_alone(config, steps=1).gradients[0], {name: each.grad for name, each in adapters.items()})


def plain_balance(model, config):
    """The first step's loss, balancing loss and loads [layers, experts]. Its last row is a filler."""
    outputs = [[] for _ in model.model.layers]
    for layer, own in zip(model.model.layers, outputs, strict=True):
        layer.mlp.gate.register_forward_hook(lambda module, inputs, output, own=own: own.append(output))
    rows = [rows_for(config).documents(row) for row in range(config.training.batch_size - 1)]
    loss = next_token_loss(config)(model, [document for row in rows for document in row])["loss"]
    lengths = [sum(len(tokens) for tokens, _ in row) for row in rows]
    by_row = (torch.stack([torch.cat([o[i] for o in own]) for own in outputs]).split(lengths, 1) for i in (0, 2))
    balance, loads, tokens = 0, 0, 0
    for logits, chosen in zip(*by_row, strict=True):
        scores = logits.sigmoid() if model.config.model_type == "glm4_moe" else logits.exp()
        (_, length, experts), counts = scores.shape, torch.nn.functional.one_hot(chosen, scores.shape[2]).sum((1, 2))
        probabilities = (scores / scores.sum(2, keepdim=True)).mean(1)
        balance = balance + length * experts * (counts / length * probabilities).sum(1).mean()
        loads, tokens = loads + counts, tokens + length
    return loss, balance / tokens, loads


@pytest.mark.parametrize(
    ("setting", "family"),
    [
        ("micro_batch_size=1", MIXTURE),
        ("micro_batch_size=3", MIXTURE),
        ("recompute_layers=all", GLM | {"first_k_dense_replace": 0}),
    ],
)
def test_the_loss_is_over_rows_and_the_bias_over_the_step_without_padding(setting, family, monkeypatch):
    documents = type(rows_for(make_config())).documents
    monkeypatch.setattr(type(rows_for(make_config())), "documents", lambda self, row: documents(self, row)[:2])
    config = make_config(f"training.{setting}", "training.balance_loss=0.5", **family | TWO_LAYERS)
    record, model = run_alone(config, steps=1), plain_model(config)
    loss, balance, loads = plain_balance(model, config)
    (loss + 0.5 * balance).backward()
    assert_same_tensors(record.gradients[0], {name: parameter.grad for name, parameter in named(model).items()})
    expected = {"loss": loss.item(), "balance_loss": balance.item(), "idle_experts": (loads == 0).sum().item()}
    expected["busiest_expert"] = (loads.max() / loads.float().mean()).item()
    assert {name: record.metrics[0][name] for name in expected} == pytest.approx(expected, rel=1e-5)
    biases = [(name, bias) for name, bias in model.named_buffers() if name.endswith("correction_bias")]
    assert len(biases) == 2 * (family["model_type"] == "glm4_moe")
    for (name, bias), load in zip(biases, loads, strict=False):
        assert torch.allclose(record.weights[name] - bias, 0.001 * (load.float().mean() - load).sign(), atol=1e-7)


@pytest.mark.parametrize(
    ("override", "architecture", "message"),
    [
        ("training.balance_loss=0.1", {}, "training.balance_loss: needs a model with experts"),
        ("training.balance_bias_rate=0.1", MIXTURE, "routers have no such bias"),
        ("training.cuda_graph=false", MIXTURE | {"num_local_experts": 4}, "name the same number, but differ"),
        ("model.lora={rank: 4, targets: [experts]}", MIXTURE, "rank: must be a multiple of 8"),
        ("model.lora={dropout: 0.1, targets: [experts]}", MIXTURE, "dropout: must be 0"),
        ("training.precision=fp8", MIXTURE, r"multiples of 16.*down_proj is \(32, 24\)"),
        ("parallel.expert=2", {}, "parallel.expert: needs a model with experts"),
        ("model.architecture.num_experts_per_tok=9", MIXTURE, "there are only 8 experts"),
    ],
)
def test_refusals(override, architecture, message):
    with pytest.raises(ConfigError, match=message):
        run_alone(make_config(override, **architecture))


def test_muon_takes_the_gate_and_the_up_of_each_expert_alone():
    config = make_config("optimizer.name=muon", "optimizer.weight_decay=0", **MIXTURE)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    record = run_alone(config, steps=1)
    change = LivelyWeights().state_dict(config)[name] - record.weights[name]
    expected = orthogonalise(record.gradients[0][name].reshape(16, 24, 32)) * 0.2 * 32**0.5 * config.optimizer.lr
    assert_same_tensors({name: change.view_as(expected)}, {name: expected}, tolerance=1e-3)
