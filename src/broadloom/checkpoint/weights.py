"""The weights of any MODEL: a hub name, a Hugging Face folder, a run folder or a checkpoint."""

import math
import zlib
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from broadloom.checkpoint.manifest import read_manifest
from broadloom.checkpoint.reading import Checkpoint, find_checkpoint, is_checkpoint
from broadloom.comm.group import ALONE, Group
from broadloom.config.hub import model_folder
from broadloom.model.expert_files import StackedExperts
from broadloom.model.pretrained import ConvertedWeights, PretrainedWeights, SafetensorsFolder, StoredWeights, whole
from broadloom.model.weights import WeightSource
from broadloom.plan.layout.buffers import Box
from broadloom.spec.architecture import Architecture
from broadloom.spec.layers import Linear

_SAMPLED_ELEMENTS = 2**14  # at each end of a weight


def open_weights(
    name: str | Path, architecture: Architecture, fallback: WeightSource | None = None, host: Group = ALONE
) -> PretrainedWeights:
    """A model's weights, with its adapters merged. New adapters come from `fallback`.

    The ranks of `host` must all call this, and share the work of checking a checkpoint.
    """
    checkpoint = find_checkpoint(Path(name).expanduser(), host)
    if checkpoint:
        return PretrainedWeights(MergedWeights(checkpoint, architecture), architecture, fallback)
    stored: StoredWeights = SafetensorsFolder(model_folder(name, weights=True))
    if not architecture.is_native:
        stored = ConvertedWeights(stored, architecture.modules.conversion().load)
    else:
        stored = StackedExperts(stored, architecture)
    return PretrainedWeights(stored, architecture, fallback)


def weights_fingerprint(name: str) -> str:
    """Tells two models apart from a sample of each weight, and stays the same when a model's folder is moved.

    Older checkpoints recorded only the part before the dash, so compare with `startswith`.
    """
    folder = model_folder(name, weights=True)
    if is_checkpoint(folder):
        return read_manifest(folder).fingerprint
    stored, first_rows, samples = SafetensorsFolder(folder), 0, 0
    for weight, shape in sorted(stored.shapes.items()):
        if not (weight.endswith((".weight", ".bias")) and 0 < len(shape) <= 2 and all(shape)):
            continue
        rows, columns = range(shape[0]), range(math.prod(shape[1:]))
        height = max(1, _SAMPLED_ELEMENTS // len(columns))
        top, bottom = (
            stored.read(weight, Box(end, columns)).float().numpy() for end in (rows[:height], rows[-height:])
        )
        samples = zlib.crc32(top.tobytes() + bottom.tobytes(), samples)
        if weight.endswith(".weight") and len(shape) == 2:
            first_rows = zlib.crc32(top[0].tobytes(), first_rows)
    return f"{first_rows:08x}-{samples:08x}"


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


class MergedWeights:
    """A checkpoint's weights in fp32, each with its adapter added in."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture) -> None:
        self._checkpoint, self.folder = checkpoint, checkpoint.folder
        parameters = checkpoint.manifest.parameters.items()
        self.shapes = {name: each.shape for name, each in parameters if not (is_adapter(name) or each.carried)}
        blocks = zip(architecture.block_names, architecture.blocks, strict=True)
        self._transposed = {
            f"{at}.{each.name}" for at, block in blocks for each in block.find(Linear) if each.transposed
        }

    def read(self, name: str, box: Box) -> Tensor:
        weight, manifest = self._read(name, box), self._checkpoint.manifest
        layer, lora = name.removesuffix(".weight"), manifest.setup.lora
        if lora and f"{layer}.lora_A.weight" in manifest.parameters:
            transposed = layer in self._transposed
            outputs, inputs = (box.columns, box.rows) if transposed else (box.rows, box.columns)
            down = self._read(f"{layer}.lora_A.weight", Box(range(lora.rank), inputs))
            up = self._read(f"{layer}.lora_B.weight", Box(outputs, range(lora.rank)))
            weight.addmm_(*((down.T, up.T) if transposed else (up, down)), alpha=lora.alpha / lora.rank)
        return weight

    def others(self, used: Collection[str]) -> dict[str, Callable[[], Tensor]]:
        unused = {name: partial(whole, self, name) for name in self.shapes if name not in used}
        return {**unused, **self._checkpoint.carried()}

    def _read(self, name: str, box: Box) -> Tensor:
        return self._checkpoint.read_into(torch.zeros(box.shape), name, box)
