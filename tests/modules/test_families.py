"""Today's families on transformers' own layers take transformers' steps, on one rank and on two."""

from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file

import broadloom
from broadloom.config import load_config
from broadloom.model.opening import open_architecture
from tests.data.fixtures import write_lines
from tests.families import FAMILIES
from tests.modules.oracle import assert_same_steps, config_for, our_steps, saved_model, their_steps
from tests.ranks import run_ranks
from tests.training.harness import merge
from tests.training.test_layouts import hostile_slots

pytestmark = pytest.mark.slow

LAYOUTS = ["zero: 3", "pipeline: 2", "zero: 1", "zero: 2, breadth: 2"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


@cache
def expected(folders, family):
    """The model is saved as it was before its steps."""
    return their_steps(saved_model(family, folders / family), config_for(folders / family))


def layout_of(family):
    """Each family meets one of the layouts. Gemma 4 hands more than its hidden state on, so it has no pipeline."""
    return "zero: 3" if family == "gemma4_text" else LAYOUTS[FAMILIES.index(family) % len(LAYOUTS)]


def hostile_steps(configs):
    with hostile_slots("cpu"):
        return [our_steps(config) for config in configs]


@cache
def on_two_ranks(folders):
    for family in FAMILIES:
        expected(folders, family)
    configs = [config_for(folders / family, f"parallel={{{layout_of(family)}}}") for family in FAMILIES]
    return dict(zip(FAMILIES, zip(*run_ranks(hostile_steps, 2, configs), strict=True), strict=True))


@pytest.mark.parametrize("family", [*FAMILIES, "pegasus"])  # which freezes its own table of positions
def test_one_rank_takes_transformers_steps(folders, family):
    steps = expected(folders, family)
    assert_same_steps(merge([our_steps(config_for(folders / family))]), steps)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_take_transformers_steps(folders, family):
    assert_same_steps(merge(on_two_ranks(folders)[family]), expected(folders, family))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_export_is_what_save_pretrained_writes_and_generates_alike(folders, family, tmp_path):
    """At a learning rate of zero the weights stay as they are, so the files must be the same."""
    expected(folders, family)
    data = write_lines(tmp_path / "rows.jsonl", [{"text": "warp and weft"}] * 4)
    changes = [f"output={tmp_path / 'run'}", f"data.train={data}", "training.steps=1", "optimizer.lr=0"]
    broadloom.train(load_config(config_for(folders / family), changes))

    export = tmp_path / "run/model"
    before, after = (load_file(folder / "model.safetensors") for folder in (folders / family, export))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(export).architectures[0])
    model, report = kind.from_pretrained(export, output_loading_info=True)
    assert not any(report.values())

    if not open_architecture(config_for(export, "model.implementation=auto").model).is_native:
        prompt = list(b"The loom's")
        theirs = model.generate(torch.tensor([prompt]), max_new_tokens=4, min_new_tokens=4, do_sample=False)
        generator = broadloom.load_generator(export, "cpu")
        ours = generator.generate([prompt], max_new_tokens=4, temperature=0, ignore_end=True)[0].token_ids
        assert ours == theirs[0, len(prompt) :].tolist()
