"""The picture of each layer's load by expert, over a run."""

import base64
import struct
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from broadloom.report.history import Loads

# The colours of a load relative to an even share, from a quarter of it to four times, and the colour of none at all.
_LOG_LOADS, _COLOURS, _IDLE = (-2, 0, 2), ((40, 100, 190), (240, 240, 240), (200, 60, 30)), (0, 0, 0)


@dataclass(frozen=True)
class LoadMaps:
    caption: str
    layers: dict[str, str]  # a PNG for each, as a data URL


def draw_loads(records: list[Loads]) -> LoadMaps | None:
    if not records:
        return None
    last, layers = records[-1], {}
    for layer, latest in last.layers.items():
        loads = np.array([own for each in records if len(own := each.layers.get(layer, ())) == len(latest)]).T
        idle = [str(expert) for expert, load in enumerate(latest) if not load]
        title = f"layer {layer}" + (f", idle: {', '.join(idle[:8])}{', ...' * (len(idle) > 8)}" if idle else "")
        layers[title] = _png(_coloured(loads))
    caption = (
        f"Experts run down, and steps {records[0].step:,} to {last.step:,} across. Grey is an even share of tokens, "
        "blue a quarter of that or less, red four times or more, and black none. Those idle at the end are named."
    )
    return LoadMaps(caption, layers)


def _coloured(loads: NDArray[np.int64]) -> NDArray[np.uint8]:
    logs = np.log2(np.maximum(loads, 1e-9) / np.maximum(loads.mean(0), 1e-9))
    pixels = np.stack([np.interp(logs, _LOG_LOADS, channel) for channel in zip(*_COLOURS, strict=True)], axis=2)
    return np.where(loads[..., None] > 0, pixels, _IDLE).astype(np.uint8)


def _png(pixels: NDArray[np.uint8]) -> str:
    """A large model has a million cells, which is too many for shapes."""
    height, width, _ = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with its filter, which is none
    chunks = (
        b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows.tobytes()),
        b"IEND",
    )
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()
