"""Configs in the spellings that each family is published in. The reading is checked against transformers' own."""

import json
from copy import deepcopy

import pytest
import transformers

from broadloom import BroadloomError
from broadloom.config.schema import ModelConfig
from broadloom.spec.huggingface import resolve_architecture
from broadloom.spec.layers import Attention

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 6}
TEXT = SIZES | {"vocab_size": 300, "num_attention_heads": 8}
# Gemma 3's larger sizes leave out every key that has its default.
GEMMA3 = {"model_type": "gemma3", "text_config": SIZES | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}}


@pytest.fixture
def resolve(tmp_path):
    def resolve(stored, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(stored))
        return resolve_architecture(ModelConfig(pretrained=tmp_path, architecture=overrides), None)

    return resolve


def attentions(architecture):
    return [layer for block in architecture.blocks for layer in block.find(Attention)]


def test_a_text_config_of_few_keys_has_transformers_defaults(resolve):
    ours, theirs = resolve(GEMMA3), transformers.AutoConfig.for_model(**deepcopy(GEMMA3)).text_config
    assert (ours.vocab_size, ours.tied) == (theirs.vocab_size, True)
    for layer, kind in zip(attentions(ours), theirs.layer_types, strict=True):
        rope = theirs.rope_parameters[kind]
        assert (layer.heads, layer.kv_heads) == (theirs.num_attention_heads, theirs.num_key_value_heads)
        assert (layer.rope.theta, layer.rope.factor) == (rope["rope_theta"], rope.get("factor", 1))


def test_the_text_models_keys_are_overridden_inside_text_config_or_beside_it(resolve):
    changed = resolve(GEMMA3, text_config={"rope_scaling": None})
    assert changed == resolve(GEMMA3, rope_scaling=None) != resolve(GEMMA3)
    assert [(layer.rope.kind, layer.rope.theta) for layer in attentions(changed)[-2:]] == [
        ("default", 1e4),
        ("default", 1e6),
    ]


def test_a_quantised_model_is_refused_though_its_text_config_does_not_say_so(resolve):
    with pytest.raises(BroadloomError, match=r"quantization_config.*unquantised"):
        resolve(GEMMA3 | {"quantization_config": {"quant_method": "fp8"}})


def test_a_mistral_with_both_kinds_of_layer_keeps_their_order_when_it_is_cut(resolve):
    stored = TEXT | {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"] * 3}
    cut = resolve(stored, num_hidden_layers=3, sliding_window=8)
    assert (cut.model_type, [layer.window for layer in attentions(cut)]) == ("ministral", [None, 8, None])


def test_longrope_is_read_by_its_older_name_and_needs_a_factor_for_each_pair(resolve):
    scaling = {"type": "su", "short_factor": [1, 1, 1, 1.5], "long_factor": [1, 2, 3, 4]}
    stored = TEXT | {"model_type": "phi3", "rope_scaling": scaling, "max_position_embeddings": 8192}
    rope = attentions(resolve(stored))[0].rope
    assert (rope.kind, rope.original_positions, rope.long_factor) == ("longrope", 4096, (1, 2, 3, 4))
    with pytest.raises(BroadloomError, match="short_factor needs a number for each of a head's 2 pairs"):
        resolve(stored | {"partial_rotary_factor": 0.5})
