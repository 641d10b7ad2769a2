"""Configs as the other trainers' users write them. Expected values come from those trainers' documented meanings."""

import json
import re
from pathlib import Path

import pytest
import torch
import yaml

import broadloom
from broadloom import BroadloomError
from broadloom.cli import main
from broadloom.importing import import_config
from broadloom.spec.huggingface import resolve_architecture
from broadloom.spec.units import configured_units, parameters_of
from tests.families import tiny_model

AXOLOTL = """
base_model: base
datasets:
  - {path: chats.jsonl, type: chat_template, field_messages: log, message_property_mappings: {role: who, content: said}}
sequence_len: 128
sample_packing: true
adapter: lora
lora_r: 4
lora_alpha: 6
peft_use_rslora: true
lora_target_modules: [self_attn.q_proj, v_proj]
lora_model_dir:
micro_batch_size: 2
gradient_accumulation_steps: 3
max_steps: 4
learning_rate: 2e-3
warmup_steps: 1
flash_attention: yes
load_in_8bit: false
special_tokens: {pad_token: <pad>}
output_dir: out
"""
LLAMA_FACTORY = """
model_name_or_path: base
stage: dpo
do_train: true
finetuning_type: full
dataset: pairs, more
cutoff_len: 256
packing: true
pref_beta: 0.3
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
max_steps: 4
warmup_ratio: 0.3
plot_loss: true
deepspeed: ds_z3.json
output_dir: out
"""
DATASET_INFO = {
    "pairs": {"file_name": "pairs.json", "ranking": True, "columns": {"prompt": "q", "chosen": "a", "rejected": "b"}},
    "more": {"file_name": "pairs.json", "ranking": True, "columns": {"prompt": "q", "chosen": "b", "rejected": "a"}},
    "remote": {
        "hf_hub_url": "owner/set",
        "split": "test[:50]",
        "formatting": "sharegpt",
        "columns": {"images": "i", "system": ""},
    },
}
FAST_LLM = """
training: {train_iters: 4, num_workers: 2, logs: {interval: 1}}
optimizer: {learning_rate: {base: 1.0e-03, decay_style: cosine, decay_iterations: 4, warmup_iterations: 1}}
run: {experiment_dir: out}
"""
FAST_LLM_TODAY = """
schedule: {depth_first_micro_batches: 3}
data: {micro_batch_size: 32, maximum_document_length: 16, datasets: {training: {type: random}}}
model:
  base_model:
    hidden_size: 32
    embeddings: {vocab_size: 300, dropout: 0.0}
    head: {normalization: {type: rms_norm}}
    decoder:
      num_blocks: 2
      block:
        mixer: {heads: 4, head_groups: 2, head_size: 8, add_linear_biases: no, window_size: 9, rotary: {type: default}}
        mlp: {intermediate_size: 48, gated: true, add_linear_biases: false}
        normalization: {type: rms_norm}
"""
FAST_LLM_BEFORE = """
batch: {sequence_length: 16, micro_batch_size: 2, batch_size: 6}
data: {datasets: {Training: {type: random}}}
model:
  base_model:
    vocab_size: 300
    tie_word_embeddings: false
    transformer:
      {num_layers: 2, hidden_size: 32, ffn_hidden_size: 48, num_attention_heads: 4, head_groups: 2, gated: true,
       add_linear_biases: false, window_size: 9, normalization: {type: rms_norm}, rotary: {type: default}}
"""


GRPO = """
base_model: base
rl: grpo
datasets: [{path: prompts.jsonl}]
trl: {reward_funcs: [scores.short], reward_weights: [2], num_generations: 3, max_completion_length: 4, use_vllm: true}
sequence_len: 124
micro_batch_size: 3
gradient_accumulation_steps: 2
max_steps: 4
learning_rate: 1e-3
warmup_ratio: 0.25
output_dir: out
"""
LLAMA_FACTORY_V1 = """
model: base
peft_config: {name: lora, r: 4, target_modules: all}
dist_config: {name: fsdp2}
train_dataset: sets.yaml
micro_batch_size: 1
global_batch_size: 4
cutoff_len: 64
max_steps: 4
output_dir: out
"""
SIZES = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 8}


def use_model(family, **keys):
    Path("base/config.json").write_text(json.dumps(SIZES | {"model_type": family, "num_hidden_layers": 4} | keys))


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").mkdir()
    use_model("llama")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(DATASET_INFO))


@pytest.fixture
def imported(tmp_path):
    def translate(text, ranks=1):
        (tmp_path / "theirs.yaml").write_text(text)
        (tmp_path / "run.yaml").write_text(ours := import_config(tmp_path / "theirs.yaml", ranks))
        return broadloom.load_config("run.yaml"), re.findall(r"^# - ([\w.]+?)(?::|\.? )", ours, re.MULTILINE)

    return translate


def rates_in_transformers(name, lr, warmup, steps):
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
    return [lr * get_scheduler(name, optimizer, warmup, steps).lr_lambdas[0](step) for step in range(steps)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "tokens", "schedule"),
    [
        (AXOLOTL, 2 * 3 * 128, ("cosine", 2e-3, 1)),
        (LLAMA_FACTORY, 2 * 256, ("linear", 5e-5, 2)),
        (FAST_LLM + FAST_LLM_TODAY, 3 * 32, ("cosine", 1e-3, 1)),
        (GRPO, 2 * 128, ("cosine", 1e-3, 1)),
        (LLAMA_FACTORY_V1, 4 * 64, ("constant", 1e-4, 0)),
    ],
    ids=["axolotl", "llama-factory", "fast-llm", "grpo", "llama-factory-v1"],
)
def test_an_imported_config_trains_with_the_same_step_and_schedule(imported, tmp_path, text, tokens, schedule):
    tiny_model("llama").save_pretrained("base")
    chats = ([{"who": "user", "said": f"{n}?"}, {"who": "assistant", "said": f"{n}!"}] for n in range(40))
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"log": chat}) + "\n" for chat in chats))
    (tmp_path / "data/pairs.json").write_text(json.dumps([{"q": f"{n}?", "a": "yes", "b": "no"} for n in range(20)]))
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "1?", "instruction": "1?", "output": "2"}\n' * 4)
    (tmp_path / "scores.py").write_text("def short(completions): return [-len(text) for text in completions]")
    (tmp_path / "sets.yaml").write_text("sums: {path: prompts.jsonl, source: local, converter: alpaca}")
    config, _ = imported(text)
    assert config.training.batch_size * config.data.sequence_length == tokens
    broadloom.train(broadloom.load_config("run.yaml", ["model.tokenizer=bytes", "training.device=cpu"]))
    rates = [json.loads(line)["lr"] for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    # transformers begins its warm-up at zero, one step before Broadloom's.
    expected, warmup = rates_in_transformers(*schedule, 4), schedule[2]
    assert rates == pytest.approx(expected[1 : warmup + 1] + expected[warmup:])


def test_axolotls_defaults_and_adapter_are_carried_and_its_batch_is_each_ranks(imported):
    config, notes = imported(AXOLOTL, ranks=8)
    assert (config.training.batch_size, config.seed, config.objective, notes) == (48, 42, "sft", [])
    assert (config.optimizer.betas, config.optimizer.weight_decay) == ((0.9, 0.999), 0)
    assert (config.model.lora.rank, config.model.lora.alpha, config.model.lora.targets) == (4, 6, ("q_proj", "v_proj"))
    assert config.model.lora.rslora
    assert imported(AXOLOTL + "optimizer: paged_adamw_8bit")[0].optimizer.state == "compact"
    assert imported(AXOLOTL + "optimizer: muon")[0].optimizer.name == "muon"
    assert imported(AXOLOTL + "context_parallel_size: 2", ranks=8)[0].training.batch_size == 24


@pytest.mark.parametrize(
    ("text", "quantised", "earlier"),
    [
        (AXOLOTL, "load_in_4bit: true", "lora_model_dir: earlier"),
        (LLAMA_FACTORY + "finetuning_type: lora\n", "quantization_bit: 4", "adapter_name_or_path: earlier"),
    ],
    ids=["axolotl", "llama-factory"],
)
@pytest.mark.slow
def test_qlora_and_an_earlier_adapter(imported, text, quantised, earlier):
    peft = pytest.importorskip("peft")
    assert imported(text + quantised)[0].model.quantize == "nf4"
    peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(r=5)).save_pretrained("earlier")
    model = imported(text + earlier)[0].model
    assert (model.adapter, model.lora.rank) == ("earlier", 5)


def test_fast_llms_versions_give_one_model_and_its_global_batch_stays(imported):
    (today, notes), (before, more) = (imported(FAST_LLM + text) for text in (FAST_LLM_TODAY, FAST_LLM_BEFORE))
    assert today == before and not notes + more
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 9}
    assert today.model.architecture.items() >= (sizes | {"model_type": "mistral", "tie_word_embeddings": False}).items()
    assert [imported(FAST_LLM + text, 4)[0].training.batch_size for text in (FAST_LLM_TODAY, FAST_LLM_BEFORE)] == [
        24,
        6,
    ]


def test_llama_factory_freezes_all_but_the_last_layers_and_names_a_hub_set(imported, tmp_path):
    use_model("llama", num_hidden_layers=3)
    config, notes = imported("{model_name_or_path: base, finetuning_type: freeze, dataset: remote, max_samples: 70}")
    assert config.model.freeze == ("model.embed_tokens", "model.layers.0", "lm_head", "model.norm")
    (source,) = config.data.train
    assert (source.path, source.split, source.limit, source.format) == ("hf:owner/set", "test", 50, "sharegpt")
    assert (config.training.epochs, config.training.batch_size, notes) == (3, 8, ["dataset_info.json", "packing"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("qwen3_5_text", r"model.layers.[\d]+.(mlp|self_attn).(up|q|k)_proj"),
        ("llama", r".*\.(1|3)\.self_attn\.[qv]_proj"),
        ("phi3", ["q_proj", "o_proj", "mlp.down_proj"]),
    ],
)
def test_adapters_go_where_peft_puts_them(imported, family, modules):
    peft = pytest.importorskip("peft")
    model = tiny_model(family, **{"num_hidden_layers": 4} if family == "llama" else {})
    model.config.save_pretrained("base")
    theirs = {
        name
        for name, _ in peft.inject_adapter_in_model(peft.LoraConfig(target_modules=modules), model).named_parameters()
        if "lora" in name
    }
    config, notes = imported(f"{AXOLOTL}lora_target_modules: {json.dumps(modules)}")
    assert trained(config) == {name.replace(".default", "") for name in theirs} and not notes


def trained(config):
    units = configured_units(resolve_architecture(config.model, None), config.model)
    return {weight.name for weight in parameters_of(units) if not weight.frozen}


@pytest.mark.parametrize(
    "keys", ["lora_target_modules: [q_proj, w1]", "lora_target_parameters: [experts.gate_up_proj, experts.down_proj]"]
)
def test_experts_get_adapters_and_ranks_of_their_own(imported, keys):
    use_model("mixtral")
    config, notes = imported(f"{AXOLOTL}{keys}\nlora_dropout: 0.1\nexpert_parallel_size: 2", ranks=4)
    assert "model.layers.3.mlp.experts.down_proj.lora_A.weight" in trained(config)
    assert (config.parallel.expert, config.training.batch_size, notes) == (2, 24, ["lora_dropout", "lora_r"])
    assert config.model.lora.alpha / config.model.lora.rank**0.5 == pytest.approx(6 / 4**0.5)


def test_named_parameters_are_adapted_only_in_their_blocks_and_only_if_they_are_experts(imported):
    use_model("mixtral")
    text = AXOLOTL + "lora_r: 8\nlora_target_modules: []\nlora_target_parameters: "
    config, notes = imported(text + "[layers.2.mlp.experts.gate_up_proj, layers.2.mlp.experts.down_proj]")
    assert (config.model.lora.targets, config.model.lora.layers, notes) == (("experts",), (2,), [])
    assert imported(text + "[experts.down_proj]")[1] == ["lora_target_parameters"]
    config, notes = imported(text + "[mlp.gate.weight]\nlora_target_modules: [q_proj]")
    assert (config.model.lora.targets, notes) == (("q_proj",), ["lora_target_parameters"])
    assert imported(text + "[mlp.gate.weight]")[0].model.lora.targets is None
    assert "No target is left" in Path("run.yaml").read_text()


def test_a_comma_in_a_pattern_separates_nothing(imported):
    config, notes = imported(AXOLOTL + r"lora_target_modules: .*\.[12]{1,2}\..*q_proj")
    assert (config.model.lora.targets, config.model.lora.layers, notes) == (("q_proj",), (1, 2), [])


@pytest.mark.parametrize(
    ("keys", "precision", "notes"),
    [
        ("bf16: false\nfp16: false", "fp32", []),
        ("bf16: false\nfp16: true", None, ["fp16"]),
        ("bf16: auto\nfp16: false", None, []),
        ("bf16: true\nfp8: true", "fp8", []),
    ],
)
def test_the_precision_is_kept(imported, keys, precision, notes):
    config, found = imported(AXOLOTL + keys)
    assert (config.training.precision, found) == (precision, notes)


def test_ranks_that_shared_a_pipeline_had_one_batch(imported):
    config, _ = imported(LLAMA_FACTORY + "pipeline_model_parallel_size: 4", ranks=8)
    assert (config.training.batch_size, config.parallel.pipeline) == (4, 1)


def test_only_what_is_unfrozen_is_trained(imported):
    use_model("mixtral", attention_dropout=0.1)
    unfrozen = "unfrozen_parameters: [^lm_head.weight$, 'model.layers.[3-9].block_sparse_moe.experts']"
    config, notes = imported(AXOLOTL.replace("adapter: lora", unfrozen))
    experts = {f"model.layers.3.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
    assert trained(config) == {"lm_head.weight", *experts}
    assert (config.model.architecture, notes) == ({"attention_dropout": 0}, ["config.json"])


def test_a_model_that_cannot_be_read_is_named_where_it_matters(imported):
    Path("base/config.json").unlink()
    assert imported(AXOLOTL)[0].model.lora.targets == ("q_proj", "v_proj")
    config, notes = imported(AXOLOTL + "lora_target_modules: .*q_proj")
    assert config.model.lora.targets is None and notes == ["lora_target_modules"]
    assert "has no config.json" in Path("run.yaml").read_text()


def test_grpo_counts_prompts_and_whole_batches(imported):
    text = GRPO.replace("use_vllm: true", "num_iterations: 2, epsilon_high: 0.3, top_k: 9")
    config, notes = imported(text + "save_steps: 2", ranks=4)
    assert config.checkpoint.every == 1
    assert (config.training.batch_size, config.training.steps, config.grpo.clip_high, notes) == (
        8,
        2,
        0.3,
        ["trl.top_k"],
    )
    assert [(reward.function, reward.weight) for reward in config.grpo.rewards] == [("scores.py:short", 2)]


def test_early_stopping_exports_the_best_step(imported):
    config, _ = imported(AXOLOTL + "val_set_size: 0.1\neval_steps: 0.5\nearly_stopping_patience: 3")
    assert (config.training.evaluate_every, config.training.patience, config.checkpoint.export) == (2, 3, "best")
    assert imported(AXOLOTL + "early_stopping_patience: 3")[1] == ["early_stopping_patience"]


def test_fast_llms_infilling_and_earliest_keys(imported):
    wrapped = FAST_LLM_TODAY.replace("{type: random}", "{type: fim, rate: 0.3, dataset: {type: memmap, path: code}}")
    early = FAST_LLM_BEFORE.replace("{datasets: {Training: {type: random}}}", "{path: [code], fim: {rate: 0.3}}")
    early = early.replace("rotary: {type: default}", "use_rotary_embeddings: yes, rotary_embedding_scale: -9.21034037")
    (today, notes), (before, more) = imported(FAST_LLM + wrapped), imported(FAST_LLM + early)
    assert (today.model, today.data.train, notes + more) == (before.model, before.data.train, [])
    assert (today.data.train[0].fim.rate, before.data.validation_share) == (0.3, 30 / 999)


def test_fast_llms_losses_and_adapter(imported):
    losses = "{a: {type: distillation, weight: 3, temperature: 2}, b: {type: label}}"
    text = FAST_LLM_TODAY.replace("head: {", f"peft: {{type: lora}}\n    head: {{losses: {losses}, ")
    config, notes = imported(FAST_LLM + text + "reference_models: {teacher: {pretrained: {path: base}}}")
    assert (config.distill.teacher, config.distill.temperature, config.distill.label_weight) == ("base", 2, 0.25)
    assert (config.model.lora.rank, config.model.lora.targets, notes) == (8, ("q_proj", "v_proj"), [])
    with pytest.raises(BroadloomError, match="with `objective: grpo`"):
        imported(FAST_LLM + text.replace("distillation", "gspo"))


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (AXOLOTL + "neftune_noise_alpha: 5", "neftune_noise_alpha"),
        (AXOLOTL + 'unheard_of: "a\\noutput: elsewhere"', "unheard_of"),
        (AXOLOTL + "lr_scheduler: one_cycle", "lr_scheduler"),
        (AXOLOTL + "optimizer: galore_adamw", "optimizer"),
        (AXOLOTL + "train_on_inputs: true", "train_on_inputs"),
        (LLAMA_FACTORY + "pref_loss: simpo", "pref_loss"),
        (FAST_LLM + FAST_LLM_TODAY.replace("dropout: 0.0", "lr_scale: 0.0"), "model.base_model.embeddings.lr_scale"),
        (
            FAST_LLM.replace("iterations: 4", "iterations: 9") + FAST_LLM_TODAY,
            "optimizer.learning_rate.decay_iterations",
        ),
    ],
)
def test_what_would_change_the_result_is_named_in_a_comment_and_a_warning(imported, caplog, text, key):
    config, notes = imported(text)
    assert key in notes and key in caplog.text and str(config.output) == "out"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- 1", "isn't a training config"),
        (AXOLOTL + "micro_batch_size: two", r"yaml:\d+: micro_batch_size: should be a valid integer"),
        (AXOLOTL.replace("base_model: ", "base_model:\N{NO-BREAK SPACE}base # a model\n#"), "a plain space follows"),
        (AXOLOTL + "rl: kto", "no such objective"),
        (AXOLOTL + "diffusion: {eps: 0.1}", "no such objective"),
        (GRPO + "trl: {reward_funcs: [owner/model]}", "A reward model"),
        (GRPO + "micro_batch_size: 2", "groups of 3"),
        (AXOLOTL + "lora_target_modules: [fc1]", "matches no linear layer"),
        (AXOLOTL + "lora_target_modules: '(q'", "isn't a regular expression"),
        (AXOLOTL + "lora_r: -1", "model.lora.rank"),
        (LLAMA_FACTORY + "dataset: pair", "Did you mean pairs"),
        (FAST_LLM + FAST_LLM_TODAY.replace("gated: true", "activation: relu"), "no family"),
    ],
)
def test_what_cannot_be_imported_is_refused(imported, text, message):
    with pytest.raises(BroadloomError, match=message):
        imported(text)


@pytest.mark.parametrize("text", [AXOLOTL, LLAMA_FACTORY, FAST_LLM + FAST_LLM_TODAY])
def test_train_points_to_the_command_which_prints_only_the_config(tmp_path, capsys, text):
    (tmp_path / "theirs.yaml").write_text(text)
    with pytest.raises(BroadloomError, match=r"broadloom import theirs\.yaml"):
        broadloom.load_config("theirs.yaml")
    with pytest.raises(SystemExit, match="0"):
        main(["import", "theirs.yaml", "--ranks", "2"])
    assert broadloom.load_config(yaml.safe_load(capsys.readouterr().out)).training.steps == 4


def test_accumulation_steps_lead_to_the_batch_size():
    with pytest.raises(BroadloomError, match=r"training\.batch_size counts the rows of a whole step"):
        broadloom.load_config({"output": "out", "training": {"gradient_accumulation_steps": 4}})
