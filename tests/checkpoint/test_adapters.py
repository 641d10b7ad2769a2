"""peft's adapters as a start and as a MODEL, runs that keep only theirs, and NF4 weights under them."""

import json
import shutil
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from broadloom import BroadloomError
from broadloom.checkpoint import export
from broadloom.model.standalone import Transformer
from broadloom.serving.loading import load_generator
from broadloom.text import load_tokenizer
from broadloom.training.evaluation import evaluate
from tests.checkpoint.runs import assert_same_run, make_config, metric, rewind, train
from tests.checkpoint.test_export import TOKENS, assert_close, load, logits, own_logits, save_random_model
from tests.data.fixtures import write_lines
from tests.modules.oracle import plain_steps

pytestmark = pytest.mark.slow

IDS = TOKENS[0, :24].tolist()
LORA, NF4 = "model.lora={rank: 4, alpha: 12}", "model.quantize=nf4"


@pytest.fixture
def base(tmp_path):
    save_random_model(tmp_path / "base", "qwen2", {})
    load_tokenizer(make_config(tmp_path / "unused").model).save(tmp_path / "base", False)
    return tmp_path / "base"


def tune(folder, *overrides, **options):
    """Each step has the same single row, which is also the validation set."""
    data = write_lines(folder.parent / "ids.jsonl", [{"input_ids": IDS}])
    settings = [f"data.train={data}", f"data.validation={data}", "training.batch_size=1", "optimizer.schedule=constant"]
    return train(folder, "model={}", "objective=sft", "training.steps=2", *settings, *overrides, **options)


def save_adapter(model, folder, **settings):
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder)
    return adapted


def assert_takes_the_steps_of(model, run):
    steps = plain_steps(model, [[(IDS[:-1], IDS[1:])]] * 2, make_config(run).optimizer)
    assert metric(run) == pytest.approx([loss for loss, _ in steps], rel=1e-5)
    norms = [float(torch.cat([each.flatten() for each in gradients.values()]).norm()) for _, gradients in steps]
    assert metric(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    ours = load_file(run / "model/adapter/adapter_model.safetensors")
    torch.testing.assert_close(ours, peft.get_peft_model_state_dict(model), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("implementation", "settings"),
    [
        ("native", {"use_rslora": True, "target_modules": r".*\.1\..*(v|down)_proj"}),
        ("transformers", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_a_continued_adapter_takes_the_steps_of_peft(tmp_path, base, implementation, settings):
    model = save_adapter(load(base), tmp_path / "adapter", **settings)
    assert_close(own_logits(tmp_path / "adapter"), logits(model))
    run = tune(tmp_path / "run", f"model.adapter={tmp_path / 'adapter'}", f"model.implementation={implementation}")
    assert_takes_the_steps_of(model, run)
    assert_close(logits(peft.AutoPeftModelForCausalLM.from_pretrained(run / "model/adapter")), logits(model))


@pytest.mark.parametrize(
    ("change", "override", "message"),
    [
        ({"use_dora": True}, "seed=0", "use_dora is True"),
        ({"init_lora_weights": "pissa"}, "seed=0", "init_lora_weights is 'pissa'"),
        ({"rank_pattern": {"q_proj": 2}}, "seed=0", "rank_pattern"),
        ({"base_model_name_or_path": "./gone"}, "seed=0", "base model of .* can't be found"),
        ({}, "model.lora.rank=8", "model.lora.rank: the adapter in .* has 4"),
        ({}, "model.lora.targets=[q_proj, v_proj]", "has no .*v_proj.lora_A"),
    ],
)
def test_an_adapter_that_would_be_trained_otherwise_is_refused(tmp_path, base, change, override, message):
    save_adapter(load(base), tmp_path / "adapter", target_modules=["q_proj"])
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(BroadloomError, match=message):
        tune(tmp_path / "run", f"model.adapter={path.parent}", override)


def test_a_run_that_keeps_only_its_adapter(tmp_path, base):
    go = partial(tune, tmp_path / "run", f"model.pretrained={base}", LORA, "checkpoint={every: 1, adapter_only: true}")
    losses, run = metric(go()), tmp_path / "run"
    assert {path.name.partition("-")[0] for path in run.rglob("*.safetensors")} == {
        *("weight", "exp_avg", "exp_avg_sq", "adapter_model.safetensors")
    }
    rewind(run, 1)
    assert metric(go()) == losses
    for number, model in enumerate((run, run / "model/adapter")):
        export(model, tmp_path / f"merged-{number}", "fp32")
        loss = load(tmp_path / f"merged-{number}")(TOKENS[:, :24], labels=TOKENS[:, :24]).loss.item()
        assert loss == pytest.approx(metric(run, "validation_loss")[-1], rel=1e-5)
    assert evaluate(str(run / "model"), str(tmp_path / "ids.jsonl"), "sft").loss == pytest.approx(loss, rel=1e-5)

    save_random_model(base, "qwen2", {"initializer_range": 0.2})
    for use in (lambda: go("training.steps=3"), lambda: export(run, tmp_path / "wrong")):
        with pytest.raises(BroadloomError, match="changed"):
            use()


@pytest.mark.parametrize("start", ["", "checkpoints/step-000002"])
def test_peft_loads_an_adapter_whose_base_is_a_run(tmp_path, unbroken, start):
    run = train(
        tmp_path / "dpo", f"model={{pretrained: {unbroken / start}}}", LORA, "training.steps=1", objective="dpo"
    )
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run / "model/adapter")
    assert_close(logits(adapted), logits(load(run / "model")))
    assert (run / "model/base").exists() == bool(start)


def quantised_by_bitsandbytes(base, folder, skipped):
    """Writes the folder that transformers would, with double quantisation. Returns the dequantised model."""
    oracle, model = pytest.importorskip("bitsandbytes.functional"), load(base)
    tensors = dict(model.state_dict())
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight") and not any(part in name for part in skipped):
            packed, state = oracle.quantize_4bit(weight.data, quant_type="nf4", compress_statistics=bool(skipped))
            tensors |= {name: packed} | {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
            weight.data = oracle.dequantize_4bit(packed, state)
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("model*"))
    save_file(tensors, folder / "model.safetensors")
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": skipped}
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize("implementation", ["native", "transformers"])
@pytest.mark.parametrize("published", [False, True])
def test_qlora_takes_the_steps_of_peft_on_the_dequantised_model(tmp_path, base, published, implementation, monkeypatch):
    monkeypatch.setattr("broadloom.model.weights._READ_ELEMENTS", 640)
    with torch.compiler.set_stance("force_eager"):
        model = quantised_by_bitsandbytes(base, tmp_path / "4bit", ["layers.1.self_attn.k_proj"] * published)
    model = save_adapter(model, tmp_path / "adapter", target_modules="all-linear")
    start = f"model.pretrained={tmp_path / '4bit'}" if published else NF4
    run = tune(
        tmp_path / "run", f"model.adapter={tmp_path / 'adapter'}", start, f"model.implementation={implementation}"
    )
    assert_takes_the_steps_of(model, run)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(run / "model")), logits(model))
    stored = json.loads((run / "checkpoints/step-000002/manifest.json").read_text())["parameters"]
    assert stored["model.layers.0.mlp.up_proj.weight"]["quantized"]
    if implementation == "native":
        monkeypatch.setattr("broadloom.serving.loading.Generator", lambda model, tokenizer: model)
        loaded: Transformer = load_generator(run, "cpu")
        assert_close(loaded(TOKENS), logits(model))


def test_qlora_resumes_bitwise(tmp_path):
    settings = (LORA, NF4, "training.precision=bf16", "training.steps=3")
    whole = train(tmp_path / "whole", *settings, objective="dpo")
    resumed = rewind(shutil.copytree(whole, tmp_path / "resumed"), 2)
    assert_same_run(train(resumed, *settings, objective="dpo"), whole)
