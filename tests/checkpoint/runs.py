"""Tiny real runs, and what they leave in their folders."""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file

import broadloom
from broadloom.checkpoint import Run
from broadloom.config import load_config
from broadloom.config.hub import checkpoint_folders
from broadloom.engine.state import Piece
from broadloom.plan.layout.buffers import Box
from broadloom.spec.huggingface import resolve_architecture
from broadloom.spec.units import declare_units, parameters_of
from broadloom.text import load_tokenizer
from tests.data.fixtures import write_lines

ARCHITECTURE = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}


def write_data(path, objective="pretrain", seed=0):
    random = np.random.default_rng(seed)

    def words(most):
        return "".join(random.choice(list("abc de"), random.integers(2, most)))

    shapes = {
        "sft": lambda: {"prompt": words(8), "completion": words(8)},
        "dpo": lambda: {"prompt": words(5), "chosen": "y" + words(5), "rejected": "n" + words(5)},
    }
    return write_lines(path, [shapes.get(objective, lambda: {"text": words(40)})() for _ in range(30)])


def make_config(folder, *overrides, objective="pretrain"):
    """A run of 4 steps into `folder` that saves every 2. Runs in one parent folder share their data."""
    data = folder.parent / f"{objective}.jsonl"
    settings = {
        "output": folder,
        "objective": objective,
        "model": {"architecture": ARCHITECTURE},
        "data": {"train": data if data.exists() else write_data(data, objective), "sequence_length": 24},
        "training": {"steps": 4, "batch_size": 5, "micro_batch_size": 2, "device": "cpu"},
        # With a large epsilon, Adam doesn't blow up the rounding of gradients that are nearly zero.
        "optimizer": {"lr": 1e-2, "eps": 1e-3},
        "checkpoint": {"every": 2},
    }
    return load_config(settings, overrides)


def train(folder, *overrides, **options):
    broadloom.train(make_config(folder, *overrides, **options))
    return folder


def open_run(folder, *overrides):
    config = make_config(folder, "model.freeze=[lm_head]", "checkpoint.keep=9", *overrides)
    return Run(config, resolve_architecture(config.model, 259), load_tokenizer(config.model))


def attach_zeros(run, device):
    parameters = parameters_of(declare_units(run._architecture, freeze=("lm_head",)))
    pieces = []
    for parameter in parameters:
        quantities = ("weight",) if parameter.frozen else ("weight", "exp_avg", "exp_avg_sq")
        tensors = {quantity: torch.zeros(parameter.matrix, device=device) for quantity in quantities}
        pieces.append(Piece(parameter, Box.whole(parameter), tensors, primary=True))
    run.begin("data", 100, "fp32")
    run.attach(pieces)
    return pieces


def rewind(folder, step):
    """Leave the folder as a kill soon after this step's save would have."""
    shutil.rmtree(folder / "model")
    for later, checkpoint in checkpoint_folders(folder).items():
        if later > step:
            shutil.rmtree(checkpoint)
    return folder


def saved_steps(folder):
    return sorted(checkpoint_folders(folder))


def metric(folder, name="loss"):
    return [json.loads(line).get(name) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def weights(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_run(actual, expected, tolerance=0.0):
    torch.testing.assert_close(metric(actual), metric(expected), rtol=tolerance, atol=0)
    assert weights(expected / "model")
    torch.testing.assert_close(weights(actual / "model"), weights(expected / "model"), rtol=0, atol=tolerance)


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def flip_byte(path, offset=-9):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
