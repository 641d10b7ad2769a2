import json
from contextlib import suppress

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from broadloom import BroadloomError
from broadloom.config.schema import ModelConfig
from broadloom.spec.families import FAMILIES
from broadloom.spec.huggingface import architecture_from, config_json, refuse_dropout, resolve_architecture
from broadloom.spec.layers import Attention
from broadloom.spec.rope import ROPE_KEYS, RopeSettings

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 30, "num_attention_heads": 32}
LLAMA = SIZES | {"model_type": "llama", "vocab_size": 300}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def rope_of(architecture):
    return next(architecture.find(Attention)).rope


@pytest.fixture
def resolve(tmp_path):
    def resolve(stored, vocabulary=None, **model):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | stored))
        return resolve_architecture(ModelConfig(pretrained=tmp_path, **model), vocabulary)

    return resolve


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_are_those_of_transformers_and_its_own_dump_can_be_pasted(family):
    given = LLAMA | {"model_type": family} | ({"hidden_size_per_layer_input": 0} if family == "gemma4_text" else {})
    given |= {"head_dim": 4} if family == "glm4_moe" else {}  # half of a head must be a pair
    spelt_out = transformers.AutoConfig.for_model(**given).to_dict()
    architecture = architecture_from(given)
    assert architecture == architecture_from(spelt_out) == architecture_from(config_json(architecture))
    assert architecture == resolve_architecture(ModelConfig(architecture=spelt_out), None)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500, "rope_scaling": YARN},
        {"rope_theta": 500, "rope_scaling": {"type": "yarn", "factor": 4}, "max_position_embeddings": 512},
        {"rope_parameters": YARN | {"rope_theta": 500}, "rope_scaling": None},
    ],
)
def test_rope_is_read_and_written_in_both_spellings(spelling):
    written = config_json(architecture := architecture_from(LLAMA | spelling))
    rope = rope_of(architecture)
    assert (rope.kind, rope.theta, rope.factor, rope.original_positions) == ("yarn", 500, 4, 512)
    for unknown in (["rope_parameters"], ["rope_theta", "rope_scaling"]):
        assert rope_of(architecture_from({key: value for key, value in written.items() if key not in unknown})) == rope


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ({"rope_theta": 9}, ("yarn", 9, 4)),
        ({"rope_parameters": {"factor": 8}}, ("yarn", 500, 8)),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, ("linear", 500, 2)),
        ({"rope_scaling": None}, ("default", 500, 1)),
    ],
)
def test_a_rope_override_wins_over_either_spelling(resolve, override, expected):
    for stored in ({"rope_parameters": YARN | {"rope_theta": 500}}, {"rope_theta": 500, "rope_scaling": YARN}):
        rope = rope_of(resolve(stored, architecture=override))
        assert (rope.kind, rope.theta, rope.factor) == expected


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"model_type": "gpt2"}, "model_type: 'gpt2' has no native layers"),
        ({"hidden_act": "relu"}, "hidden_act: 'relu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config.*unquantised"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic isn't supported"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "needs low_freq_factor"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["sliding_attention"] * 30}, "layer_types"),
        ({"num_key_value_heads": 5}, "must divide"),
        ({"num_hidden_layers": True}, "num_hidden_layers: should be a valid integer"),
        ({"model_type": "broadloom_sparse", "sparse_attention": {"format_version": 2}}, "newer Broadloom"),
    ],
)
def test_what_changes_the_mathematics_is_refused_by_name_and_file(resolve, stored, message):
    with pytest.raises(BroadloomError, match=rf"config\.json: .*{message}"):
        resolve(stored)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"hiden_size": 8}, "hiden_size: .*Did you mean hidden_size"),
        ({"use_bias": True}, "use_bias: isn't a setting of a llama model"),
        ({"rope_scaling": YARN | {"beta_fats": 2}}, "rope_scaling: .*Did you mean beta_fast"),
        ({"rope_theta": "big"}, "rope_theta: should be a valid number"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"vocab_size": 100}, "vocab_size: is 100, but the tokenizer has 259"),
    ],
)
def test_a_mistake_in_an_override_is_named_by_its_config_key(resolve, override, message):
    with pytest.raises(BroadloomError, match=rf"^model\.architecture\.{message}"):
        resolve({}, 259, architecture=override)


def test_stray_keys_pass_and_are_handed_on_but_remote_code_is_not(resolve, caplog):
    written = config_json(resolve({"unsloth_version": "1", "sliding_window": None, "auto_map": {"AutoModel": "a.B"}}))
    assert written["unsloth_version"] == "1" and "auto_map" not in written and "never run" in caplog.text


def test_dropout_is_refused_for_training_only(resolve):
    stored = {"model_type": "starcoder2", "attention_dropout": 0.1, "residual_dropout": 0.1}
    with pytest.raises(BroadloomError, match=r"add \{attention_dropout: 0, residual_dropout: 0\} to"):
        refuse_dropout(resolve(stored).source)
    refuse_dropout(resolve(stored, architecture={"attention_dropout": 0, "residual_dropout": 0}).source)


def test_the_embedding_grows_only_for_added_tokens(resolve):
    assert resolve_architecture(ModelConfig(architecture=SIZES), 259).vocab_size == 259
    assert resolve({}, 290, special_tokens=["<a>"]).vocab_size == 300
    assert resolve({}, 302, special_tokens=["<a>", "<b>"]).vocab_size == 302
    with pytest.raises(BroadloomError, match=r"model\.tokenizer: has 302 tokens"):
        resolve({}, 302, special_tokens=["<a>"])


def test_a_window_override_wins_over_saved_layer_types(resolve):
    stored = {"model_type": "qwen2", "layer_types": ["full_attention"] * 30, "sliding_window": None}
    architecture = resolve(stored, architecture={"use_sliding_window": True, "sliding_window": 8})
    assert [block.mixer.layer.window for block in architecture.blocks] == [None] * 28 + [8, 8]


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "smollm3"])
def test_a_window_that_no_layer_takes_is_warned_of(resolve, caplog, family):
    resolve({"model_type": family}, architecture={"sliding_window": 8, "use_sliding_window": True})
    assert not caplog.text
    resolve({"model_type": family}, architecture={"sliding_window": 8})
    assert "sliding_window: has no effect" in caplog.text and "use_sliding_window" in caplog.text


def test_a_sparse_model_stays_sparse_until_told_otherwise(resolve):
    stored = config_json(resolve({}, sparse_attention={"stride": 4, "dense_layers": [0]}))
    assert resolve(stored).sparse.dense_layers == (0,)
    assert resolve(stored, sparse_attention={"stride": 2}).sparse.stride == 2
    assert config_json(resolve(stored, architecture={"sparse_attention": None}))["model_type"] == "llama"
    with pytest.raises(BroadloomError, match="no layer 30"):
        resolve({}, sparse_attention={"stride": 4, "dense_layers": [30]})


KEYS = [
    *sorted({key for family in FAMILIES.values() for key in family.model_fields}),
    *RopeSettings.model_fields,
    *ROPE_KEYS,
    "model_type",
    "sparse_attention",
]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*FAMILIES, "yarn", 2, 64])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS), inner), max_leaves=4
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_any_config_is_refused_clearly_or_survives_a_round_trip(changes):
    with suppress(BroadloomError):
        resolve_architecture(ModelConfig(architecture=LLAMA | changes), 259)
    try:
        architecture = architecture_from(LLAMA | changes)
    except BroadloomError:
        return
    assert architecture_from(config_json(architecture)) == architecture
