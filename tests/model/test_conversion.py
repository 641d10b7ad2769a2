"""The files that transformers writes and the models that it loads are the oracle."""

import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from broadloom.errors import BroadloomError
from broadloom.model.sources.conversion import Conversion
from tests.families import FAMILIES, auto_class, tiny_model

pytestmark = pytest.mark.slow

pytest.importorskip("transformers")


def shapes_of(tensors):
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def on_meta(model):
    with torch.device("meta"):
        return auto_class(model.config).from_config(model.config)


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def once_each(model):
    first_names = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(tensor, name)
    return {name: tensor.detach() for tensor, name in first_names.items()}


def assert_gives(converted, expected, given):
    assert converted.shapes == shapes_of(expected)
    for name in converted.shapes:
        assert torch.equal(converted.read(name), expected[name]), name
        assert converted.origin(name) is None or torch.equal(given[converted.origin(name)], expected[name])
    assert not converted.unused


@pytest.mark.parametrize("family", FAMILIES)
def test_both_ways_agree_with_transformers(family, tmp_path):
    model = tiny_model(family)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    files, own, conversion = saved(model, tmp_path), once_each(model), Conversion(on_meta(model))
    assert_gives(conversion.load(shapes_of(files), files.__getitem__), model.state_dict(), files)
    assert_gives(conversion.save(shapes_of(own), own.__getitem__), files, own)


def test_one_group_is_read_at_a_time_and_once(tmp_path):
    model = tiny_model("mixtral", num_local_experts=12)  # expert 10 sorts before expert 2
    files, own, conversion = saved(model, tmp_path), once_each(model), Conversion(on_meta(model))
    for direction, given, expected in ((conversion.load, files, own), (conversion.save, own, files)):
        reads, made = [], []
        converted = direction(shapes_of(given), lambda name, g=given, r=reads: r.append(name) or g[name].clone())
        assert not reads
        for name in converted.shapes:
            assert torch.equal(converted.read(name), expected[name])
            made.append((weakref.ref(converted.read(name)), converted.sources(name)))
            assert all(sources == converted.sources(name) for tensor, sources in made if tensor() is not None)
        assert sorted(reads) == sorted(given)


@pytest.mark.parametrize("stored", ["wte.weight", "lm_head.weight"])
def test_gpt2_files_without_the_prefix_and_a_tie_under_either_name(stored, tmp_path):
    model = tiny_model("gpt2")
    files = {name.removeprefix("transformer."): tensor for name, tensor in saved(model, tmp_path).items()}
    files[stored] = files.pop("wte.weight")
    save_file(files, tmp_path / "model.safetensors")
    expected = type(model).from_pretrained(tmp_path).state_dict()
    conversion = Conversion(on_meta(model))
    assert_gives(conversion.load(shapes_of(files), files.__getitem__), expected, files)
    assert conversion.load(shapes_of(files) | {"h.0.attn.bias": (1,)}, files.__getitem__).unused == ["h.0.attn.bias"]


def test_shapes_are_the_files_own(tmp_path):
    files = saved(tiny_model("gpt_neox"), tmp_path)
    loaded = Conversion(tiny_model("gpt_neox", vocab_size=300)).load(shapes_of(files), files.__getitem__)
    assert loaded.shapes["lm_head.weight"] == (259, 32) and loaded.origin("lm_head.weight") == "embed_out.weight"


def test_a_users_modules_keep_their_names():
    model = tiny_model("mixtral")
    model.value_head, model.model.layers[0].adapter = nn.Linear(32, 1), nn.Linear(32, 32)
    for module, names in ((model, ["value_head.bias", "model.layers.0.adapter.weight"]), (nn.Linear(2, 3), ["bias"])):
        own = once_each(module)
        written = Conversion(module).save(shapes_of(own), own.__getitem__)
        loaded = Conversion(module).load(written.shapes, written.read)
        assert [written.origin(name) for name in names] == [loaded.origin(name) for name in names] == names
        assert_gives(loaded, own, {name: written.read(name) for name in written.shapes})


def test_a_missing_expert_is_named(tmp_path):
    model = tiny_model("mixtral")
    files = saved(model, tmp_path)
    del files["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    with pytest.raises(BroadloomError, match=r"layers\.1\.mlp\.experts\.gate_up_proj can't be made from the 7 tensors"):
        Conversion(model).load(shapes_of(files), files.__getitem__)
