"""A trainer's current weights as one model on this rank, to generate with."""

from collections import Counter

import torch
from torch import Tensor

from broadloom.engine.engine import Engine
from broadloom.errors import BroadloomError
from broadloom.generation.transformers_decoder import TransformersModel
from broadloom.model.standalone import Transformer
from broadloom.model.weights import UnitWeights
from broadloom.plan.layout.buffers import Box
from broadloom.spec.parameters import Parameter


def whole_model(engine: Engine) -> Transformer | TransformersModel:
    """It is good until the next update. All ranks call this together. None is a tensor, pipeline or expert rank.

    It reads the engine's own slots, with adapters unmerged. Only units that take turns in a slot, as under ZeRO-3, are
    gathered into memory that the model owns. Under FP8 it reads the bf16 weights that those in FP8 are cast from.
    """
    state, shards, weights = engine.state, engine.world.shards, {}
    for owner, buffer in _buffers(engine).items():
        unit = state.units[owner]
        state.pending.wait_for_weights(owner)
        border = unit.layout.trained.size
        for whole, shard in ((buffer[:border], unit.shadow), (buffer[border:], unit.frozen)):
            if shards.size > 1 and len(shard):
                shards.all_gather(whole, shard)
        weights[owner] = UnitWeights(unit.layout, buffer, unit.gradient_slot)
        weights[owner].buffers = unit.weights.buffers
    if engine.architecture.is_native:
        return Transformer(engine.architecture, weights, engine.world.device, buffer.dtype, engine.units)
    return TransformersModel(engine.architecture, _Merged(engine, weights), engine.world.device, buffer.dtype)


class _Merged:
    """Whole weights for transformers' own layers. Those know no adapters, so a matrix that has one is copied."""

    def __init__(self, engine: Engine, weights: dict[int, UnitWeights]) -> None:
        units, self._transposed = engine.units, engine.architecture.transposed
        self._homes = {name: (weights[unit.owner], unit.lora) for unit in units for name in weights[unit.owner].entries}

    def read(self, parameter: Parameter, box: Box) -> Tensor:
        (weights, lora), layer = self._homes[parameter.name], parameter.name.removesuffix(".weight")
        weight = weights[parameter.name].data.flatten()[: box.size].view(box.shape)  # without a table's padding
        if lora and (down := weights.get(f"{layer}.lora_A.weight")):
            up = weights[f"{layer}.lora_B.weight"]
            factors = (down.data.T, up.data.T) if layer in self._transposed else (up.data, down.data)
            return weight.addmm(*factors, alpha=lora.scale)
        return weight


def _buffers(engine: Engine) -> dict[int, Tensor]:
    slot_of, slots = engine.state.holding.weight_slots, {o: unit.weight_slot for o, unit in engine.state.units.items()}
    tenants = Counter(slot_of.values())
    shared = [owner for owner in slots if tenants[slot_of[owner]] > 1]
    try:
        copies = {owner: torch.empty_like(slots[owner]) for owner in shared}
    except torch.OutOfMemoryError:
        copies = {}
    if shared and engine.world.host.max(torch.tensor([int(not copies)])):  # or the others would wait in a gather
        size = sum(slots[owner].nbytes for owner in shared) / 2**30
        raise BroadloomError(
            f"Generating needs the whole model on a rank, and there is no room for its {size:.1f} GiB."
        )
    return slots | copies
