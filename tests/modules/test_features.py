"""What else a model on transformers' layers gets, and what it is refused."""

import json
import sys
from unittest.mock import patch

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import broadloom
from broadloom import BroadloomError
from broadloom.cli import main
from broadloom.config import dump_config, load_config
from broadloom.config.schema import ModelConfig
from broadloom.model.modules import units
from broadloom.model.opening import open_architecture
from broadloom.report.history import read_starts
from broadloom.report.pictures import draw_pictures
from broadloom.training.evaluation import evaluate
from tests.checkpoint.runs import assert_same_run, rewind, write_data
from tests.families import tiny_config
from tests.modules.oracle import assert_same_steps, config_for, our_steps, saved_model, their_steps
from tests.ranks import run_ranks
from tests.training.harness import assert_same_tensors, make_config, merge, run_alone

pytestmark = pytest.mark.slow

TOKENS = torch.tensor([list(b"Plain weave, then twill.")])
THEIRS = "model.implementation=transformers"


def run_config(tmp_path, *overrides, name="run"):
    data = write_data(tmp_path / "rows.jsonl")
    return config_for(tmp_path / "base", f"output={tmp_path / name}", f"data.train={data}", *overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        ["objective=sft", "optimizer.offload=true"],
        ["objective=dpo", "model.lora={rank: 4, alpha: 6}", "training.recompute_layers=all"],
        ["objective=distill", "distill={teacher: unused, temperature: 2, label_weight: 0.25}"],
        ["model.freeze=['model.embed_tokens', 'model.layers.0.*', '*.gate_proj']", "training.z_loss=0.01"],
    ],
    ids=["offload", "dpo and lora", "distillation", "freezing"],
)
def test_transformers_layers_take_the_native_steps(overrides):
    """The native steps are held to transformers and peft elsewhere."""
    with patch("tests.training.harness.LivelyWeights.read", read_by_name):
        native, theirs = (run_alone(make_config(*overrides, *more)) for more in ([], [THEIRS]))
    assert theirs.metrics[1] == pytest.approx(native.metrics[1], rel=1e-5, abs=1e-6)
    assert_same_tensors(theirs.gradients[1], native.gradients[1])


def read_by_name(self, parameter, box):
    generator = torch.Generator().manual_seed(self.seed + sum(parameter.name.encode()))
    return box.of(torch.randn(parameter.matrix, generator=generator) * 0.1 + (parameter.role == "norm"))


@pytest.mark.parametrize("family", ["gemma4_text", "bert", "bloom", "mamba2"])
def test_recomputing_every_layer_changes_nothing(tmp_path, family):
    """These have keys that layers share, a head whose bias has two names, ALiBi, and no attention at all."""
    model, config = saved_model(family, tmp_path), config_for(tmp_path, "training.recompute_layers=all")
    assert_same_steps(merge([our_steps(config)]), their_steps(model, config))


def test_compiled_layers_take_the_same_steps(tmp_path):
    model, config = saved_model("mistral", tmp_path), config_for(tmp_path, "training.recompute_layers=0")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile_whole(module, original=torch.nn.Module.compile):
        original(module, backend=backend, fullgraph=True)

    with patch.object(units, "uses_kernels", lambda _: True), patch.object(torch.nn.Module, "compile", compile_whole):
        assert_same_steps(merge([our_steps(config)]), their_steps(model, config))
    assert 0 < len(graphs) <= 3


@pytest.mark.parametrize("family", ["gpt2", "lfm2"])
def test_an_adapter_loads_in_peft_and_gives_the_merged_models_logits(tmp_path, family):
    base = saved_model(family, tmp_path / "base").eval()
    before = base(TOKENS).logits
    export = broadloom.train(run_config(tmp_path, "model.lora={rank: 4, alpha: 8, dropout: 0.1}")).model_path
    merged = transformers.AutoModelForCausalLM.from_pretrained(export)(TOKENS).logits
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, export / "adapter")(TOKENS).logits, merged)
    assert (merged - before).abs().max() > 1e-3


def test_dropout_is_applied_and_a_resumed_run_draws_the_same(tmp_path):
    saved_model("gpt2", tmp_path / "base", resid_pdrop=0.3, attn_pdrop=0.3)
    settings = "checkpoint.every=1", "training.steps=3", "checkpoint.keep=3"
    whole = broadloom.train(run_config(tmp_path, *settings, "training.recompute_layers=0"))
    broadloom.train(config := run_config(tmp_path, *settings, "training.recompute_layers=all", name="again"))
    rewind(tmp_path / "again", 1)
    broadloom.train(config)
    assert_same_run(tmp_path / "again", tmp_path / "run")
    calm = broadloom.train(
        run_config(tmp_path, *settings, "model.architecture={resid_pdrop: 0, attn_pdrop: 0}", name="calm")
    )
    assert abs(calm.metrics["loss"] - whole.metrics["loss"]) > 1e-3


def test_a_run_resumes_on_other_ranks_with_its_buffers_and_its_extra_head(tmp_path):
    saved_model("deepseek_v3", tmp_path / "base")
    extra = {"model.layers.9.eh_proj.weight": torch.randn(3, 2).half(), "model.layers.9.count": torch.tensor(2**40)}
    file = tmp_path / "base/model.safetensors"
    save_file(load_file(file) | extra, file, {"format": "pt"})
    settings = "checkpoint.every=1", "training.steps=3", "checkpoint.keep=3"
    broadloom.train(run_config(tmp_path, *settings))
    run_ranks(broadloom.train, 2, config := run_config(tmp_path, *settings, name="again"))
    rewind(tmp_path / "again", 1)
    file.unlink()
    export = load_file(broadloom.train(config).model_path / "model.safetensors")
    assert_same_run(tmp_path / "again", tmp_path / "run", tolerance=1e-5)
    torch.testing.assert_close({name: export[name] for name in extra}, extra, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["gpt2", "qwen3_next", "qwen2_5_vl"])
def test_a_model_starts_from_scratch_as_its_family_initialises_it(tmp_path, family):
    theirs = saved_model(family, tmp_path / "base").config
    changes = "model.pretrained=null", f"model.architecture={json.dumps(tiny_config(family))}", "optimizer.lr=0"
    export = broadloom.train(run_config(tmp_path, *changes, "training.steps=1")).model_path
    ours, report = getattr(transformers, theirs.architectures[0]).from_pretrained(export, output_loading_info=True)
    fresh = dict(type(ours)(theirs).named_parameters())
    assert not any(report.values())
    for name, weight in ours.named_parameters():
        if weight.numel() > 500:
            assert weight.std().item() == pytest.approx(fresh[name].std().item(), rel=0.2), name
        elif fresh[name].numel() > 1 and fresh[name].std() == 0:
            assert torch.equal(weight, fresh[name]), name


def test_auto_says_why_it_takes_transformers_layers_and_plan_and_the_report_need_no_more(tmp_path, caplog, capsys):
    saved_model("llama", tmp_path / "base", hidden_act="relu")
    config = run_config(tmp_path, "model.implementation=auto")
    with caplog.at_level("INFO", "broadloom"):
        broadloom.train(config)
    assert "Taking transformers' layers, because of hidden_act: 'relu'" in caplog.text
    assert draw_pictures(config.output, config.model_dump(mode="json"), read_starts(config.output)).schedule.lanes

    (tmp_path / "run.yaml").write_text(dump_config(config))
    with pytest.raises(SystemExit, match="0"):
        main(["plan", str(tmp_path / "run.yaml"), "--ranks", "4"])
    assert "only an estimate" in " ".join(capsys.readouterr().out.split())


def test_a_model_of_any_size_is_probed_in_little_memory():
    architecture = {"model_type": "mixtral", "num_hidden_layers": 4, "vocab_size": 128_000}  # 27 GB in fp32
    blocks = open_architecture(ModelConfig(architecture=architecture, implementation="transformers")).blocks
    assert sum(parameter.size for parameter in blocks[0].parameters()) > 1.4e9 and len(set(blocks)) == 1


@pytest.mark.parametrize(
    ("family", "override", "message"),
    [
        ("gpt2", "training.precision=fp8", "training.precision: fp8 needs native layers"),
        ("gpt2", "training.recompute_activations=true", "training.recompute_activations: needs native layers"),
        ("gpt2", "training.cuda_graph=true", "training.cuda_graph: needs"),
        ("gpt2", "model.sparse_attention={stride: 2}", "model.sparse_attention: needs native layers"),
        ("gpt2", "model.implementation=native", "model.implementation: can't be native.*'gpt2' has no native layers"),
        ("gpt2", "model.architecture.n_embed=8", "n_embed: isn't a setting of a gpt2 model. Did you mean n_embd"),
        ("gpt2", "model.architecture.model_type=gtp2", "has no model 'gtp2'.*never run. Did you mean gpt2"),
        ("gpt2", "data.sequence_length=600", "more than the 512 positions"),
        ("gpt2", "parallel.tensor=2", "parallel.tensor: tensor parallelism needs native layers"),
        ("gpt2", "parallel.context=2", "parallel.context: context parallelism needs native layers"),
        ("gemma4_text", "parallel.pipeline=2", "hand on more than the hidden state"),
        ("mixtral", "model.architecture.output_router_logits=true", "asks for a balancing loss"),
        ("bert", "model.architecture.is_decoder=false", "isn't causal"),
    ],
)
def test_what_such_a_model_cannot_have_is_refused_by_name(tmp_path, family, override, message):
    saved_model(family, tmp_path / "base")
    with pytest.raises(BroadloomError, match=message):
        broadloom.train(run_config(tmp_path, override))


def test_without_transformers_the_message_names_the_extra():
    with patch.dict(sys.modules, transformers=None), pytest.raises(BroadloomError, match=r"broadloom\[transformers\]"):
        open_architecture(make_config(model_type="gpt2").model)


@pytest.mark.hub
def test_the_real_gpt2_has_transformers_loss_and_fine_tunes(tmp_path):
    name, text = "openai-community/gpt2", "A loom holds the warp under tension, and the weft passes through it."
    (tmp_path / "text.txt").write_text(text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor([*tokenizer(text).input_ids, tokenizer.eos_token_id])

    def loss_of(model):
        with torch.no_grad():
            logits = transformers.AutoModelForCausalLM.from_pretrained(model)(ids[None]).logits[0]
        return F.cross_entropy(logits[:-1], ids[1:]).item()

    before = evaluate(name, str(tmp_path / "text.txt"), sequence_length=32).loss
    assert before == pytest.approx(loss_of(name), rel=1e-5)
    config = {
        "output": tmp_path / "run",
        "model": {"pretrained": name, "freeze": ["transformer.wte", "transformer.h.[0-8].*"]},
        "data": {"sequence_length": 32},
        "training": {"steps": 3, "batch_size": 1, "device": "cpu"},
    }
    assert loss_of(broadloom.train(load_config(config), train_data=[{"text": text}] * 8).model_path) < before - 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma4_text", "qwen3_5_text", "gpt_oss", "gpt2"])
def test_bf16_on_a_gpu_is_as_near_to_fp32_as_transformers_own(tmp_path, family):
    model, config = saved_model(family, tmp_path), config_for(tmp_path, "training.device=cuda")
    exact = their_steps(model, config)[0][1]
    rounded = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16, attn_implementation="eager")

    def error(gradients):
        return torch.cat([(gradients[name].float() - truth).flatten() for name, truth in exact.items()]).norm()

    assert error(merge([our_steps(config)]).gradients[0]) <= 2 * error(their_steps(rounded, config)[0][1])
