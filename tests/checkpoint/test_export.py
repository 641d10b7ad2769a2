import json
import sys

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from broadloom import BroadloomError
from broadloom.checkpoint import export, open_weights
from broadloom.config.hub import model_folder
from broadloom.config.schema import ModelConfig
from broadloom.model.standalone import Transformer
from broadloom.spec.huggingface import resolve_architecture
from broadloom.text import load_tokenizer
from tests import commands
from tests.checkpoint.runs import ARCHITECTURE, contents, metric, train, weights
from tests.data.fixtures import write_lines
from tests.text.folders import write_folder

pytestmark = pytest.mark.slow

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 16.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama3": ("llama", {"rope_scaling": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_theta": 500.0, "pad_token_id": 0}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 16}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": YARN | {"rope_theta": 1e3}}),
    "starcoder2": ("starcoder2", {"sliding_window": 9, "bos_token_id": 1, "eos_token_id": 1}),
}
TOKENS = torch.randint(259, (1, 250), generator=torch.Generator().manual_seed(0))


def save_random_model(folder, family, settings):
    torch.manual_seed(0)
    settings = ARCHITECTURE | {"vocab_size": 259, "max_position_embeddings": 256} | settings
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size="40KB")
    return model.eval()


def tune(folder, base, *overrides):
    return train(folder, f"model={{pretrained: '{base}', tokenizer: bytes}}", "training.steps=2", *overrides)


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens).logits


@torch.no_grad()
def own_logits(name, tokens=TOKENS):
    architecture = resolve_architecture(ModelConfig(pretrained=str(name)), None)
    return Transformer(architecture, open_weights(name, architecture), torch.device("cpu"), torch.float32)(tokens)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


@pytest.mark.parametrize(("family", "settings"), MODELS.values(), ids=MODELS)
def test_each_family_comes_back_as_it_went_in(tmp_path, family, settings):
    original = save_random_model(tmp_path / "base", family, settings)
    assert_close(own_logits(tmp_path / "base"), logits(original))
    run = tune(tmp_path / "run", tmp_path / "base", "optimizer.lr=0")
    assert torch.equal(logits(load(run / "model")), logits(original))
    assert weights(run / "model").keys() == weights(tmp_path / "base").keys()


@pytest.mark.parametrize(
    ("model", "lora", "added"),
    [
        ("biased", "{rank: 4, alpha: 12}", 0),
        ("starcoder2", "{rank: 2, targets: [c_proj, q_proj], layers: [1]}", 0),
        ("qwen3", "{rank: 4, train_embeddings: true}", 0),
        ("linear", "{rank: 4, train_embeddings: true}", 1),
        ("mistral", "{rank: 4}", 1),
    ],
)
def test_peft_gives_the_logits_of_the_merged_model(tmp_path, log, model, lora, added):
    base = save_random_model(tmp_path / "base", *MODELS[model])
    before = logits(base)
    run = tune(tmp_path / "run", tmp_path / "base", f"model.lora={lora}", f"model.special_tokens={['<new>'] * added}")
    merged = logits(load(run / "model"))
    assert (merged[..., :259] - before).abs().max() > 0.05
    base.resize_token_embeddings(259 + added, mean_resizing=False)
    assert_close(logits(peft.PeftModel.from_pretrained(base, run / "model/adapter")), merged)
    assert_close(own_logits(run), merged)
    assert ("vLLM refuses" in log.text) == bool(added or "train_embeddings" in lora)


def test_transformers_and_llama_cpp_find_the_tokenizer_that_was_trained_with(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    folder = write_folder(tmp_path / "tokenizer")
    (folder / "tokenizer.model").write_bytes(b"pieces")
    settings = [f"model.tokenizer={folder}", "model.special_tokens=[<new>]", "model.architecture.model_type=qwen2"]
    model = train(tmp_path / "run", "training.steps=1", *settings) / "model"
    text, ours = "the user asks: cafe\u0301\n\nand the <new>", load_tokenizer(ModelConfig(pretrained=str(model)))
    for trusted in (None, True):
        theirs = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=trusted)
        assert theirs(text).input_ids == ours.encode(text)
    added = json.loads((model / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert (model / "tokenizer.model").read_bytes() == b"pieces"
    assert added[str(ours.vocab_size - 1)]["content"] == "<new>"


def test_the_merged_model_has_the_loss_that_training_saw(tmp_path, unbroken):
    data = write_lines(tmp_path / "ids.jsonl", [{"input_ids": TOKENS[0, :24].tolist()}])
    run = tune(tmp_path / "run", unbroken, "model.lora={rank: 4, alpha: 12}", f"data.validation={data}")
    loss = load(run / "model")(TOKENS[:, :24], labels=TOKENS[:, :24]).loss.item()
    assert metric(run, "validation_loss")[-1] == pytest.approx(loss, rel=1e-5)


def test_a_large_model_is_written_in_shards_and_in_runs_of_rows(unbroken, tmp_path, monkeypatch):
    export(unbroken / "checkpoints/step-000002", tmp_path / "out")
    monkeypatch.setattr("broadloom.checkpoint.exporting.model.SHARD_BYTES", 30_000)
    monkeypatch.setattr("broadloom.checkpoint.exporting.model._ELEMENTS_AT_ONCE", 100)
    export(unbroken, tmp_path / "out")
    assert len(list((tmp_path / "out").glob("model-*"))) > 2 and not (tmp_path / "out/model.safetensors").exists()
    assert torch.equal(logits(load(tmp_path / "out")), logits(load(unbroken / "model")))


def test_a_bf16_run_exports_bf16_unless_told_otherwise(tmp_path):
    run = train(tmp_path / "run", "training.precision=bf16", "training.steps=1")
    commands.run("export", run, tmp_path / "masters", "--dtype", "fp32")
    masters = weights(tmp_path / "masters")
    assert (load(run / "model").dtype, load(tmp_path / "masters").dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(weights(run / "model"), {n: w.bfloat16() for n, w in masters.items()}, rtol=0, atol=0)
    assert not torch.equal(masters["lm_head.weight"], masters["lm_head.weight"].bfloat16().float())


def test_the_three_configs_agree_on_when_to_stop(tmp_path):
    folder = train(tmp_path / "run", "training.steps=1", objective="sft") / "model"
    model, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert model.config.eos_token_id == model.generation_config.eos_token_id == tokenizer.eos_token_id == 256


def test_a_model_distilled_on_a_users_template_stops_at_its_end_of_turn(tmp_path, unbroken):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    settings = (f"distill.teacher={unbroken}", f"model.chat_template={template}", "training.steps=1")
    folder = train(tmp_path / "run", *settings, objective="distill") / "model"
    end = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|im_end|>")
    assert end in load(folder).generation_config.eos_token_id


def test_a_sparse_export_never_loads_as_dense(tmp_path):
    run = train(tmp_path / "run", "training.steps=1", "model.sparse_attention={block: 16, local_blocks: 1, stride: 2}")
    with pytest.raises(ValueError, match="broadloom_sparse"):
        AutoModelForCausalLM.from_pretrained(run / "model")
    assert resolve_architecture(ModelConfig(pretrained=str(run / "model")), None).sparse.stride == 2


def test_an_export_overwrites_nothing_that_is_not_its_own(run):
    before = contents(run.parent)
    for target in (run, run / "checkpoints/step-000002", run.parent / "pretrain.jsonl"):
        with pytest.raises(BroadloomError, match=r"Give a .*folder"):
            export(run, target)
    assert contents(run.parent) == before


def test_an_export_record_cannot_name_files_outside_its_folder(run):
    record = run / "model/broadloom.json"
    (run / "model/link").symlink_to(run)
    record.write_text(json.dumps({"files": ["../metrics.jsonl", str(run / "metrics.jsonl"), "link/metrics.jsonl"]}))
    export(run, run / "model")
    assert (run / "metrics.jsonl").exists()


RIVER = (
    "The river rose slowly through the night, and by morning the lower fields were under water. The farmers moved "
    "their sheep to the hill, counted them twice, and waited for the rain to stop. Nobody in the village could "
    "remember a wetter spring."
)


@pytest.mark.hub
def test_a_real_model_loads_trains_on_and_exports(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    tokens = torch.tensor([load_tokenizer(ModelConfig(pretrained=name)).encode(RIVER)])
    data = write_lines(tmp_path / "ids.jsonl", [{"input_ids": tokens[0].tolist()}])
    settings = [f"model={{pretrained: {name}}}", f"data={{train: '{data}', sequence_length: 49}}", "optimizer.lr=1e-3"]
    run = train(tmp_path / "run", *settings, "training={steps: 1, batch_size: 1, device: cpu}")
    assert metric(run) == [pytest.approx(3.478988, abs=2e-5)]
    exported = logits(load(run / "model"), tokens)
    assert torch.nn.functional.cross_entropy(exported[0, :-1], tokens[0, 1:]) < 3.4
    assert_close(own_logits(run, tokens), exported)
    assert (run / "model/tokenizer.json").read_bytes() == (model_folder(name) / "tokenizer.json").read_bytes()
