"""The weights of any MODEL: a hub name, a Hugging Face folder, a run folder or a checkpoint."""

import zlib
from pathlib import Path

import torch
from torch import Tensor

from broadloom.checkpoint.manifest import read_manifest
from broadloom.checkpoint.reading import Checkpoint, find_checkpoint, is_checkpoint
from broadloom.comm.group import ALONE, Group
from broadloom.config.hub import model_folder
from broadloom.model.pretrained import PretrainedWeights, SafetensorsFolder
from broadloom.model.weights import WeightSource
from broadloom.plan.layout.buffers import Box
from broadloom.spec.architecture import Architecture


def open_weights(
    name: str | Path, architecture: Architecture, fallback: WeightSource | None = None, host: Group = ALONE
) -> WeightSource:
    """A model's weights, with its adapters merged. New adapters come from `fallback`.

    The ranks of `host` must all call this, and share the work of checking a checkpoint.
    """
    checkpoint = find_checkpoint(Path(name).expanduser(), host)
    stored = MergedWeights(checkpoint) if checkpoint else SafetensorsFolder(model_folder(name, weights=True))
    return PretrainedWeights(stored, architecture, fallback)


def weights_fingerprint(name: str) -> str:
    """Tells two models apart from the first row of each matrix, and stays the same when a model's folder is moved."""
    folder = model_folder(name, weights=True)
    if is_checkpoint(folder):
        return read_manifest(folder).fingerprint
    stored, crc = SafetensorsFolder(folder), 0
    for weight, shape in sorted(stored.shapes.items()):
        if weight.endswith(".weight") and len(shape) == 2 and all(shape):
            crc = zlib.crc32(stored.read(weight, Box(range(1), range(shape[1]))).float().numpy().tobytes(), crc)
    return f"{crc:08x}"


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


class MergedWeights:
    """A checkpoint's weights in fp32, each with its adapter added in."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.folder = checkpoint.folder
        parameters = checkpoint.manifest.parameters
        self.shapes: dict[str, tuple[int, ...]] = {n: p.shape for n, p in parameters.items() if not is_adapter(n)}

    def read(self, name: str, box: Box) -> Tensor:
        weight, manifest = self._read(name, box), self._checkpoint.manifest
        layer, lora = name.removesuffix(".weight"), manifest.setup.lora
        if lora and f"{layer}.lora_A.weight" in manifest.parameters:
            down = self._read(f"{layer}.lora_A.weight", Box(range(lora.rank), box.columns))
            up = self._read(f"{layer}.lora_B.weight", Box(box.rows, range(lora.rank)))
            weight.addmm_(up, down, alpha=lora.alpha / lora.rank)
        return weight

    def _read(self, name: str, box: Box) -> Tensor:
        return self._checkpoint.read_into(torch.zeros(box.shape), name, box)
