import json

import pytest
import torch
from safetensors.torch import save_file

from broadloom import BroadloomError
from broadloom.config.schema import LoraConfig
from broadloom.model.sources.initial import InitialWeights
from broadloom.model.sources.pretrained import PretrainedWeights, SafetensorsFolder
from broadloom.model.sources.tensorfile import TensorFile
from broadloom.plan.layout.buffers import Box
from broadloom.spec.huggingface import architecture_from, config_json
from broadloom.spec.units import declare_units, parameters_of

SIZES = {"vocab_size": 10, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
UNTIED = architecture_from(SIZES | {"model_type": "llama"})
TIED = architecture_from(UNTIED.settings | {"tie_word_embeddings": True})
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def declared(architecture, lora=None):
    return {parameter.name: parameter for parameter in parameters_of(declare_units(architecture, lora))}


def random_weights(architecture):
    return {name: torch.randn(parameter.shape).bfloat16() for name, parameter in declared(architecture).items()}


@pytest.fixture
def open_stored(tmp_path):
    def open_stored(tensors, stored=UNTIED, wanted=None, fallback=None):
        save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(config_json(stored)))
        return PretrainedWeights(SafetensorsFolder(tmp_path), wanted or stored, fallback)

    return open_stored


def read_whole(source, parameter):
    return source.read(parameter, Box.whole(parameter))


def test_any_box_of_a_grown_embedding(open_stored):
    tensors, grown = random_weights(UNTIED), architecture_from(UNTIED.settings | {"vocab_size": 13})
    source = open_stored(tensors, wanted=grown)
    for name in (EMBEDDING, HEAD):
        old = tensors[name].float()
        expected = torch.cat([old, old.mean(0).expand(3, -1)])
        for top, bottom in ((0, 13), (2, 5), (9, 11), (11, 13), (13, 13)):
            values = source.read(declared(grown)[name], Box(range(top, bottom), range(3, 7)))
            torch.testing.assert_close(values.float(), expected[top:bottom, 3:7])


def test_adapters_come_from_the_fallback(open_stored):
    fallback = InitialWeights(0)
    adapter = declared(UNTIED, LoraConfig())["model.layers.0.mlp.up_proj.lora_A.weight"]
    source = open_stored(random_weights(UNTIED), fallback=fallback)
    assert torch.equal(read_whole(source, adapter), read_whole(fallback, adapter))


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD], ["embed_tokens.weight"]])
def test_a_tied_weight_under_any_of_its_names_and_untied_on_request(open_stored, caplog, names):
    tensors = random_weights(TIED)
    table = tensors.pop(EMBEDDING)
    tensors |= {name: table.clone() for name in names} | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    assert torch.equal(read_whole(open_stored(tensors, TIED), declared(TIED)[EMBEDDING]), table)
    assert torch.equal(read_whole(open_stored(tensors, TIED, UNTIED), declared(UNTIED)[HEAD]), table)
    assert not caplog.text


@pytest.mark.parametrize(
    ("wanted", "unused"),
    [(TIED, HEAD), (architecture_from(UNTIED.settings | {"num_hidden_layers": 1}), "model.layers.1")],
)
def test_unused_weights_are_reported(open_stored, caplog, wanted, unused):
    open_stored(random_weights(UNTIED), wanted=wanted)
    assert "unused" in caplog.text and unused in caplog.text


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (None, "has no weight lm_head"),
        (torch.zeros(10, 9), r"has shape \[10, 9\], but this architecture needs \[10, 8\]"),
        (torch.zeros(11, 8), r"has shape \[11, 8\]"),
        (torch.zeros(10, 8, dtype=torch.int8), "is I8"),
    ],
)
def test_weights_that_do_not_fit_are_refused_up_front(open_stored, head, message):
    tensors = {name: tensor for name, tensor in (random_weights(UNTIED) | {HEAD: head}).items() if tensor is not None}
    with pytest.raises(BroadloomError, match=message):
        open_stored(tensors)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("pytorch_model.bin", "", "never read"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "1.safetensors"}}', r"1\.safetensors is missing"),
    ],
)
def test_folders_without_readable_weights(tmp_path, file, content, message):
    (tmp_path / file).write_text(content)
    with pytest.raises(BroadloomError, match=message):
        SafetensorsFolder(tmp_path)


def test_the_far_end_of_a_file_that_is_larger_than_memory(tmp_path):
    rows, last = 2**28, torch.arange(1024.0)
    header = json.dumps({"a": {"dtype": "F32", "shape": [rows, 1024], "data_offsets": [0, 4096 * rows]}}).encode()
    with (tmp_path / "sparse.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(4096 * (rows - 1), 1)
        file.write(last.numpy().tobytes())
    stored, box = TensorFile(tmp_path / "sparse.safetensors"), Box(range(rows - 2, rows), range(5, 8))
    assert stored.read("a", box).tolist() == [[0, 0, 0], [5, 6, 7]]
    stored.path.unlink()
    with pytest.raises(BroadloomError, match="went away"):
        stored.read("a", box)
