"""Gemma 4 has a stored scalar in each layer, so its oracle is a saved model."""

import pytest

from broadloom.config.schema import ModelConfig
from broadloom.model.opening import open_architecture
from tests.modules.oracle import assert_same_steps, config_for, our_steps, saved_model, their_steps
from tests.training.harness import merge

pytestmark = pytest.mark.slow

NATIVE = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}


@pytest.mark.parametrize("changes", [{}, {"attention_k_eq_v": True, "num_global_key_value_heads": 1}], ids=str)
def test_it_takes_transformers_steps(tmp_path, changes):
    model = saved_model("gemma4_text", tmp_path, final_logit_softcapping=2.0, **NATIVE | changes)
    config = config_for(tmp_path, "model.implementation=native")
    assert_same_steps(merge([our_steps(config)]), their_steps(model, config))


def test_a_size_with_inputs_for_each_layer_takes_transformers_layers(tmp_path, caplog):
    saved_model("gemma4_text", tmp_path)
    with caplog.at_level("INFO", "broadloom"):
        assert not open_architecture(ModelConfig(pretrained=tmp_path)).is_native
    assert "hidden_size_per_layer_input: native layers have no inputs for each layer" in caplog.text
