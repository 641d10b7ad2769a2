"""A folder that transformers saved goes through a native run, and comes back as transformers would save it."""

import json
from copy import deepcopy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import broadloom
from broadloom.attention import load_in_transformers
from tests.checkpoint.test_export import TOKENS, assert_close, logits, own_logits, tune
from tests.families import tiny_config
from tests.training.harness import GEMMA2, GEMMA3, GEMMA4, LLAMA, OLMO3, PHI3, QWEN3_5
from tests.training.test_against_transformers import MODELS
from tests.training.test_experts import MODELS as MIXTURES

pytestmark = pytest.mark.slow

CONFIGS = {name: LLAMA | MODELS[name] for name in ("granite", "ministral", "ministral3", "olmo2", "smollm3")}
CONFIGS |= {family["model_type"]: LLAMA | family for family in (GEMMA2, OLMO3, PHI3)}
BESIDE_A_TOWER = {"gemma3": GEMMA3, "gemma4": GEMMA4, "mistral3": MODELS["ministral3"], "qwen3_5": QWEN3_5}
CONFIGS |= {name: LLAMA | MIXTURES[name] for name in ("mixtral", "qwen3_moe", "glm4_moe", "gpt_oss", "qwen3_next")}
BESIDE_A_TOWER["qwen3_5_moe"] = MIXTURES["qwen3_5_moe_text"]
BESIDE_A_TOWER["gemma4_unified"] = GEMMA4 | {"model_type": "gemma4_unified_text"}


def saved(name, folder):
    settings = CONFIGS.get(name) or tiny_config(name) | {"text_config": LLAMA | BESIDE_A_TOWER[name]}
    config = transformers.AutoConfig.for_model(**deepcopy(settings))
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageTextToText if name in BESIDE_A_TOWER else transformers.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="eager")
    for tensor in (*model.parameters(), *(x for key, x in model.named_buffers() if "layer_scalar" in key)):
        tensor.data.add_(0.1 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    return model.eval()


def tune_natively(folder, *overrides):
    return tune(folder / "run", folder / "base", "model.implementation=native", *overrides) / "model"


@pytest.mark.parametrize("name", [*CONFIGS, *BESIDE_A_TOWER])
def test_the_export_has_the_same_files_and_greedy_tokens(tmp_path, name):
    original = saved(name, tmp_path / "base")
    export = tune_natively(tmp_path, "optimizer.lr=0", "training.steps=1")
    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path / "base", export))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    model, report = type(original).from_pretrained(export, output_loading_info=True, attn_implementation="eager")
    assert not any(report.values())
    assert_close(logits(model), logits(original))

    prompt = TOKENS[:, :12]
    theirs = original.generate(prompt, max_new_tokens=8, do_sample=False, eos_token_id=None)[0, 12:]
    ours = broadloom.load_generator(export, "cpu").generate(
        prompt.tolist(), max_new_tokens=8, temperature=0, ignore_end=True
    )
    assert ours[0].token_ids == theirs.tolist()


def test_mxfp4_experts_are_read_as_transformers_reads_them(tmp_path, monkeypatch):
    monkeypatch.setitem(CONFIGS, "gpt_oss", CONFIGS["gpt_oss"] | {"intermediate_size": 64})
    original, base = saved("gpt_oss", tmp_path / "base"), tmp_path / "base"
    tensors = load_file(base / "model.safetensors")
    for name, stack in original.named_parameters():
        if stack.ndim == 3:
            shape = len(stack), stack.shape[2], stack.shape[1] // 32
            blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(123, 128, shape).byte()
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stack.data = convert_moe_packed_tensors(blocks, scales).float()  # large enough to meet the limit
            del tensors[name]
    save_file(tensors, base / "model.safetensors")
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (base / "config.json").write_text(json.dumps(config))
    assert_close(own_logits(base), logits(original))
    export = tune_natively(tmp_path, "optimizer.lr=0", "training.steps=1")
    assert_close(logits(type(original).from_pretrained(export)), logits(original))


@pytest.mark.parametrize("name", ["glm4_moe", "gpt_oss"])
def test_adapters_on_experts_go_to_peft_and_come_back(tmp_path, name):
    original = saved(name, tmp_path / "base")
    targets = "[experts, up_proj]" if name == "glm4_moe" else "[experts]"
    export = tune_natively(tmp_path, f"model.lora={{rank: 8, targets: {targets}}}")
    assert not torch.allclose(logits(original), own_logits(export), atol=1e-2)
    adapted = peft.PeftModel.from_pretrained(original, export / "adapter")
    assert_close(logits(adapted), own_logits(export))
    adapted.save_pretrained(tmp_path / "peft")
    assert_close(own_logits(tmp_path / "peft"), logits(adapted))
    if name == "glm4_moe":
        settings = f"model.adapter={tmp_path / 'peft'}", "optimizer.lr=0", "training.steps=1"
        assert_close(own_logits(tune(tmp_path / "again", tmp_path / "base", *settings) / "model"), logits(adapted))


def test_a_missing_expert_is_named(tmp_path):
    saved("mixtral", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(
        broadloom.BroadloomError, match=r"layers\.1\.block_sparse_moe\.experts\.2\.w3\.weight is missing"
    ):
        own_logits(tmp_path)


def test_an_adapter_leaves_the_vision_tower_alone(tmp_path):
    original = saved("gemma3", tmp_path / "base")
    export = tune_natively(tmp_path, "model.lora={rank: 2}")
    adapted = peft.PeftModel.from_pretrained(original, export / "adapter")
    assert not any("vision" in name and "lora" in name for name, _ in adapted.named_parameters())
    assert_close(logits(adapted), own_logits(export))


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5"])
def test_s2_takes_the_full_attention_layers_in_transformers_too(tmp_path, name):
    original = saved(name, tmp_path / "base")
    pattern = "model.sparse_attention={block: 16, local_blocks: 1, stride: 4}"
    export = tune_natively(tmp_path, pattern, "optimizer.lr=0", "training.steps=1")
    assert_close(logits(load_in_transformers(export)), own_logits(export))
    assert not torch.allclose(logits(original), own_logits(export), atol=1e-3)
