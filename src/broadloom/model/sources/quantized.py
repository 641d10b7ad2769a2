"""Weights on their way into NF4, and out of the files that bitsandbytes writes."""

import json
import math
from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor

from broadloom.errors import BroadloomError
from broadloom.model.sources.pretrained import StoredWeights, whole
from broadloom.model.weights import WeightSource
from broadloom.ops.quantised import nf4
from broadloom.plan.layout.buffers import Box
from broadloom.spec.parameters import NF4_BLOCK, Parameter, round_up

_STATE = ".quant_state.bitsandbytes__nf4"
_PARTS = (_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


def read_rounded(source: WeightSource, parameter: Parameter, box: Box) -> Tensor:
    """The fp32 values that a box has once its parameter is in NF4."""
    columns = Box.whole(parameter).columns
    step = NF4_BLOCK // math.gcd(NF4_BLOCK, len(columns))  # so many rows make whole blocks
    rows = range(box.rows.start // step * step, round_up(box.rows.stop, step))
    values = nf4.dequantize(nf4.quantize(source.read(parameter, Box(rows, columns))), torch.float32)
    wanted = Box(range(box.rows.start - rows.start, box.rows.stop - rows.start), box.columns)
    return wanted.of(values.view(len(rows), -1))


class BitsAndBytesWeights:
    """A folder's NF4 weights in fp32, from which quantising gives the same codes and scales again."""

    def __init__(self, stored: StoredWeights) -> None:
        self._stored, self.folder = stored, stored.folder
        self._states = {
            name.removesuffix(_STATE): json.loads(whole(stored, name).numpy().tobytes())
            for name in stored.shapes
            if name.endswith(_STATE)
        }
        parts = {name + part for name in self._states for part in _PARTS}
        self.shapes = {name: shape for name, shape in stored.shapes.items() if name not in parts}
        self.shapes |= {name: tuple(state["shape"]) for name, state in self._states.items()}
        for name, state in self._states.items():
            if state["blocksize"] != NF4_BLOCK or math.prod(state["shape"]) % NF4_BLOCK:
                problem = f"{name} isn't made of whole blocks of {NF4_BLOCK}"
                raise BroadloomError(f"{self.folder}: {problem}. Use the model's unquantised weights.")

    def read(self, name: str, box: Box) -> Tensor:
        if name not in self._states:
            return self._stored.read(name, box)
        width = math.prod(self.shapes[name][1:])
        start, stop = box.rows.start * width, box.rows.stop * width
        blocks = range(start // NF4_BLOCK, -(-stop // NF4_BLOCK))
        size = NF4_BLOCK // 2 // self._run(name, range(1)).itemsize  # its bytes may be stored as any type
        codes = nf4.codes_of(self._run(name, range(blocks.start * size, blocks.stop * size)).view(torch.uint8))
        values = (
            whole(self._stored, f"{name}.quant_map")[codes].view(-1, NF4_BLOCK) * self._scales(name, blocks)[:, None]
        )
        rows = values.flatten()[start % NF4_BLOCK :][: stop - start].view(-1, width)
        return rows[:, box.columns.start : box.columns.stop]

    def others(self, used: Collection[str]) -> dict[str, Callable[[], Tensor]]:
        return {name: partial(whole, self, name) for name in self.shapes if name not in used}

    def _scales(self, name: str, blocks: range) -> Tensor:
        """With double quantisation they are bytes, with scales of their own."""
        scales, state = self._run(f"{name}.absmax", blocks), self._states[name]
        if "nested_offset" not in state:
            return scales.float()
        table, nested = (whole(self._stored, f"{name}.nested_{part}") for part in ("quant_map", "absmax"))
        groups = torch.arange(blocks.start, blocks.stop) // state["nested_blocksize"]
        return table[scales.int()] * nested[groups] + state["nested_offset"]

    def _run(self, name: str, span: range) -> Tensor:
        return self._stored.read(name, Box(span, range(1))).flatten()
