"""`version-1/` was written by two tensor ranks at step 2 of `SETTINGS`. Never write it again: users have such files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from broadloom import BroadloomError
from broadloom.checkpoint import export
from broadloom.checkpoint.manifest import DamageError, read_manifest, write_manifest
from tests.checkpoint.runs import ARCHITECTURE, contents, metric, train, weights

VERSION_1 = Path(__file__).with_name("version-1")
TINY = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
SETTINGS = [
    f"model.architecture={json.dumps(ARCHITECTURE | TINY | {'tie_word_embeddings': True})}",
    "model.freeze=[model.embed_tokens]",
]


def assemble_as_the_manual_says(folder):
    whole = {}
    for name, entry in json.loads((folder / "manifest.json").read_text())["parameters"].items():
        matrix = torch.empty(entry["shape"]).view(entry["shape"][0], -1)
        for rank, top, bottom, left, right in entry["parts"]:
            file = load_file(folder / f"{'frozen' if entry['frozen'] else 'weight'}-{rank:05d}.safetensors")
            matrix[top:bottom, left:right] = file[f"{name}[{top}:{bottom},{left}:{right}]"]
        whole[name] = matrix.view(entry["shape"])
    return whole


def test_version_2_still_finds_the_weights_that_it_leaves_out(tmp_path):
    """`version-2/` is step 1 of QLoRA from random weights. The sum is its first export's. Never write it again."""
    export(VERSION_1.with_name("version-2"), tmp_path / "model")
    merged = weights(tmp_path / "model")["model.layers.0.mlp.up_proj.weight"]
    assert merged.sum().item() == pytest.approx(-0.1157316, rel=1e-5)


def test_version_1_still_exports_and_trains_on(tmp_path):
    export(VERSION_1, tmp_path / "model")
    torch.testing.assert_close(weights(tmp_path / "model"), assemble_as_the_manual_says(VERSION_1), rtol=0, atol=0)
    branch = train(tmp_path / "branch", *SETTINGS, f"checkpoint.branch_from={VERSION_1}")
    assert metric(branch, "step") == [3, 4]


def test_a_newer_format_is_refused_and_not_taken_for_damage(run):
    path = run / "checkpoints/step-000004/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    before = contents(run)
    with pytest.raises(BroadloomError, match=r"format version 3.*Upgrade"):
        train(run)
    assert contents(run) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.files.update({"../a.json": manifest.files["config.json"]}), "outside its folder"),
        (lambda manifest: manifest.files.pop("weight-00001.safetensors"), "no checksum"),
        (lambda manifest: manifest.parameters["model.embed_tokens.weight"].parts.pop(), "don't cover"),
    ],
)
def test_a_manifest_is_checked_even_if_its_checksum_is_right(tmp_path, change, message):
    folder = shutil.copytree(VERSION_1, tmp_path / "checkpoint")
    change(manifest := read_manifest(folder))
    write_manifest(folder, manifest)
    with pytest.raises(DamageError, match=message):
        export(folder, tmp_path / "model")
