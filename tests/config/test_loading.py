import contextlib
import logging
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from broadloom.config import dump_config, load_config, open_config
from broadloom.config.keys import all_keys
from broadloom.config.loading import load_source
from broadloom.errors import BroadloomError, ConfigError

BASE = """\
output: runs/a
model:
  architecture:
    hidden_size: 32
data:
  train: corpus.txt
training:
  steps: 10
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text):
        Path("run.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return "run.yaml"

    return write


def message(source, overrides=()):
    with pytest.raises(BroadloomError) as caught:
        load_config(source, overrides)
    return str(caught.value)


def test_scalars_mean_what_they_look_like(write):
    text = BASE.replace("32", "32\n    rms_norm_eps: 1e-5").replace("corpus.txt", "{path: no, name: 007}")
    config = load_config(write(f"{text}  batch_size: 010\n  evaluate_rows: 1e3\nseed: 1_000\noptimizer: {{lr: 1e-4}}"))
    assert config.model.architecture["rms_norm_eps"] == 1e-5
    assert (config.data.train[0].path, config.data.train[0].name) == ("no", "007")
    assert (config.training.batch_size, config.training.evaluate_rows, config.seed) == (10, 1000, 1000)
    assert config.optimizer.lr == 1e-4


@pytest.mark.parametrize(
    ("addition", "expected"),
    [
        ("  steps: 20", "run.yaml:9: training.steps: given twice, first on line 8"),
        ("  batch_size: true", "run.yaml:9: training.batch_size: takes a value other than true or false"),
        ("  batch_size: 1.5", "run.yaml:9: training.batch_size: should be a whole number, not 1.5"),
        ("  batch_size: 0", "run.yaml:9: training.batch_size: should be greater than 0, not 0"),
        ("  batchsize: 4", "run.yaml:9: training.batchsize: unknown key. Did you mean batch_size?"),
        ("  lr: 1e-3", "run.yaml:9: training.lr: unknown key. Did you mean optimizer.lr?"),
        ("  learning_rate: 1e-3", "Did you mean optimizer.lr?"),
        ("  precision: fp16", "training.precision: should be 'fp32', 'bf16' or 'fp8', not 'fp16'"),
        ("  recompute_layers: some", "run.yaml:9: training.recompute_layers: should be a count or `all`"),
        ("  epochs: 1", "run.yaml:9: training.epochs: training.steps is given too"),
        ("\tseed: 1", "Indent with spaces"),
        ("optimizer.lr: 1", "run.yaml:9: optimizer.lr: unknown key. Dotted keys are for the command line"),
        ("optimizer:\n  lr: nan", "run.yaml:10: optimizer.lr: should be a finite number"),
        ("optimizer:\n  betas:\n  - 0.9\n  - 1.5", "run.yaml:12: optimizer.betas.1: should be less than 1"),
        ("optimizer: {decay_steps: 5}", "run.yaml:9: optimizer.decay_steps: only applies with `schedule: wsd`"),
        ("optimizer: {min_lr: 1}", "optimizer.min_lr: the floor is above"),
        ("parallel: {zero: true}", "parallel.zero: takes a value other than true or false"),
        ("dpo: {beta: 0.5}", "run.yaml:9: dpo.beta: only applies with `objective: dpo`"),
        ("distill: {teacher: t}", "run.yaml:9: distill: only applies with `objective: distill`"),
        ("  z_loss: 1e-4\nobjective: dpo", "run.yaml:9: training.z_loss: only applies to pretrain and sft"),
        ("objective: distill", "run.yaml:9: objective: distill needs a teacher"),
        ("seed: !!python/name:os.getcwd", "run.yaml:9: the tag"),
        ("seed: *.txt", "Put a path that starts with * in quotes"),
        ("seed: &loop [*loop]", "an alias contains itself"),
        pytest.param("seed: " + "[" * 50_000, "run.yaml:9: nested more than 32", id="nesting"),
        pytest.param("#" * 2**21, "2 MiB at most", id="size"),
    ],
)
def test_a_mistake_is_named_with_its_place(write, addition, expected):
    assert expected in message(write(BASE + addition))


def test_an_alias_bomb_is_refused(write):
    levels = ["a0: &a0 [x, x]"] + [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    assert "more than 200,000 values" in message(write("\n".join(levels)))


def test_files_that_are_no_config(write):
    assert "absent.yaml: can't read the config" in message("absent.yaml")
    assert "run.yaml:1: the config is empty" in message(write("# nothing\n"))
    assert "isn't a mapping" in message(write("- a\n"))
    assert "isn't UTF-8" in message(write(b"output: caf\xe9\n"))
    assert message(write("output: a\n")).startswith("run.yaml: training: give the length of the run")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(write, encoding):
    assert load_config(write(BASE.replace("\n", "\r\n").encode(encoding))) == load_config(write(BASE))


def test_shorthands_and_merges(write):
    data = "train: [a.txt, &b {path: b, weight: 2}, {<<: *b, path: ~/c}]\n  validation: {code: x, web: {path: y}}"
    config = load_config(write(BASE.replace("train: corpus.txt", data) + "optimizer:\nlogging: {profile_steps: 3}"))
    sources = [(source.path, source.weight) for source in config.data.train]
    assert sources == [("a.txt", None), ("b", 2), (str(Path.home() / "c"), 2)]
    assert [(source.name, source.path) for source in config.data.validation] == [("code", "x"), ("web", "y")]
    assert (config.optimizer.lr, config.logging.profile_steps) == (3e-4, (3,))


def test_overrides_win_and_are_typed(write):
    overrides = [
        "data.train=[{path: a}, b]",
        "data.train.0.weight=3",
        "data.validation=*.jsonl",
        "model.architecture.rope_theta=1e5",
        "model.lora.rank=4",
        "training.steps=null",
        "training.epochs=2",
    ]
    config = load_config(write(BASE), overrides)
    assert (config.data.train[0].weight, config.data.validation[0].path) == (3, "*.jsonl")
    assert config.model.architecture == {"hidden_size": 32, "rope_theta": 1e5}
    assert (config.model.lora.rank, config.training.steps, config.training.epochs) == (4, None, 2)


@pytest.mark.parametrize("source", ["a", "{path: a}", "[a]"])
@pytest.mark.parametrize("override", ["data.train.0.weight=2", "data.train.weight=2"])
def test_an_override_reaches_a_source_under_any_shorthand(write, source, override):
    text = BASE.replace("corpus.txt", f"{source}\n  validation: {{news: b}}")
    data = load_config(write(text), [override, "data.validation.news.split=test"]).data
    assert [(source.path, source.weight) for source in data.train] == [("a", 2)]
    assert [(source.name, source.path, source.split) for source in data.validation] == [("news", "b", "test")]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("training.steps=x", "command line: training.steps: should be a whole number"),
        ("trainig.steps=3", "command line: trainig: unknown key. Did you mean training?"),
        ("output.name=2", "can't set name inside the single value 'runs/a'"),
        ("data.train.1.weight=2", "1 isn't an index of this list, which has 1 items"),
        ("output=", "output: should be text, not null"),
        ("steps", "Write KEY=VALUE"),
    ],
)
def test_a_bad_override(write, override, expected):
    assert expected in message(write(BASE), [override])


def test_a_source_on_the_command_line():
    assert load_source("*.txt").path == "*.txt"
    assert load_source("{path: a, fields: {text: question}}").fields == {"text": "question"}
    with pytest.raises(BroadloomError, match=r"DATA: feilds: unknown key\. Did you mean fields"):
        load_source("{path: a, feilds: {}}")


def test_a_later_error_gets_the_line(write):
    with pytest.raises(BroadloomError) as caught, open_config(write(BASE)):
        raise ConfigError("model.architecture.hidden_size", "doesn't divide.")
    assert str(caught.value) == "run.yaml:4: model.architecture.hidden_size: doesn't divide."


def test_an_idle_setting_is_reported(write, caplog):
    with caplog.at_level(logging.WARNING):
        load_config(write(BASE + "parallel: {schedule: 1f1b}"))
    assert "run.yaml:9: parallel.schedule: has no effect without parallel.pipeline" in caplog.text


def test_the_dump_loads_back_here_and_in_pyyaml(write):
    overrides = ["data.train=['1e3', 'no', '010']", "model.architecture.eps=1e-7", "model.sparse_attention.stride=2"]
    config = load_config(write(BASE), overrides)
    assert load_config(write(dump_config(config))) == config
    assert load_config(yaml.safe_load(dump_config(config))) == config
    assert load_config(config) == config


def test_a_dict_may_hold_paths_and_is_left_alone(tmp_path):
    values = {"output": tmp_path, "model": {"pretrained": tmp_path}, "data": {"train": tmp_path}}
    assert load_config(values, ["training.steps=1"]).data.train[0].path == str(tmp_path)
    assert "training" not in values


@settings(max_examples=200, deadline=None)
@given(st.sampled_from([key for key, _ in all_keys()]), st.text("[]{}:,&*!'\"<?|-.e01 a\n\\", max_size=12))
def test_no_value_gives_a_traceback(key, text):
    with contextlib.suppress(BroadloomError):
        config = load_config(yaml.safe_load(BASE), [f"{key}={text}"])
        assert load_config(yaml.safe_load(dump_config(config))) == config
