import json

import pytest
import torch

from broadloom.attention import load_in_transformers
from broadloom.checkpoint import open_weights
from broadloom.config.schema import ModelConfig, SparseAttentionConfig
from broadloom.errors import BroadloomError
from broadloom.model.standalone import Transformer
from broadloom.spec.huggingface import config_json, resolve_architecture

transformers = pytest.importorskip("transformers")

SPARSE = SparseAttentionConfig(block=16, local_blocks=1, stride=2, dense_layers=(1,))
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {"llama": {}, "mistral": {"sliding_window": 45}}
TOKENS = torch.randint(1, 50, (2, 90), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=FAMILIES)
def export(request, tmp_path_factory):
    """An S2 export's folder, and Broadloom's own model of it."""
    folder = tmp_path_factory.mktemp(request.param)
    settings = {**SIZES, **FAMILIES[request.param], "vocab_size": 50, "num_hidden_layers": 3, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, eos_token_id=None, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    architecture = resolve_architecture(ModelConfig(pretrained=str(folder), sparse_attention=SPARSE), None)
    (folder / "config.json").write_text(json.dumps(config_json(architecture)))
    return folder, Transformer(
        architecture, open_weights(str(folder), architecture), torch.device("cpu"), torch.float32
    )


def test_logits_match_broadloom(export):
    folder, ours = export
    torch.testing.assert_close(load_in_transformers(folder)(TOKENS).logits, ours(TOKENS))


def test_padded_and_packed_documents_give_what_they_would_alone(export):
    folder, ours = export
    model, alone = load_in_transformers(folder), ours(TOKENS[:, 21:])
    positions = torch.cat([torch.arange(21), torch.arange(69)])[None]
    torch.testing.assert_close(model(TOKENS, position_ids=positions).logits[:, 21:], alone)
    real = (torch.arange(90) >= 21).expand(2, -1)
    padded = model(TOKENS, attention_mask=real, position_ids=positions, labels=TOKENS)
    torch.testing.assert_close(padded.logits[:, 21:], alone)
    padded.loss.backward()
    assert model.model.layers[0].self_attn.k_proj.weight.grad.norm() > 0


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generates_from_a_padded_batch(export, cache):
    folder, ours = export
    real = torch.arange(70) >= torch.tensor([[0], [9]])
    options = {"max_new_tokens": 14, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    result = load_in_transformers(folder).generate(
        TOKENS[:, :70], attention_mask=real, cache_implementation=cache, do_sample=False, **options
    )
    for row, start in enumerate([0, 9]):
        expected = ours(result.sequences[row : row + 1, start:-1])[0, -14:]
        torch.testing.assert_close(torch.stack(result.logits)[:, row], expected)


def test_stays_sparse_when_saved_again(export, tmp_path):
    folder, ours = export
    load_in_transformers(folder).save_pretrained(tmp_path)
    torch.testing.assert_close(load_in_transformers(tmp_path)(TOKENS).logits, ours(TOKENS))
    with pytest.raises(ValueError, match="broadloom_sparse"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_refuses_what_would_lose_the_pattern(export):
    with pytest.raises(BroadloomError, match="attn_implementation"):
        load_in_transformers(export[0], attn_implementation="sdpa")
    with pytest.raises(BroadloomError, match="attention_mask"):
        load_in_transformers(export[0])(TOKENS, attention_mask=torch.ones(2, 1, 90, 90, dtype=torch.bool))
