"""Which weights are kept in NF4, if they are frozen."""

from collections.abc import Mapping
from typing import Any

from broadloom.errors import ConfigError
from broadloom.spec.architecture import Architecture
from broadloom.spec.layers import Linear
from broadloom.spec.layers.linear import Matmul
from broadloom.spec.parameters import NF4_BLOCK, Parameter


def is_nf4(settings: object) -> bool:
    """Whether a config.json's `quantization_config` is that of a `bnb-4bit` folder."""
    return (
        isinstance(settings, Mapping)
        and bool(settings.get("load_in_4bit"))
        and settings.get("bnb_4bit_quant_type") == "nf4"
    )


def quantized_names(architecture: Architecture, asked: bool = False) -> frozenset[str]:
    """The blocks' linear layers, and if `asked` their experts. A `bnb-4bit` model has its own unasked."""
    stored: Any = (architecture.outer or architecture.source).get("quantization_config")
    if not asked and not is_nf4(stored):
        return frozenset()
    skipped = [f".{name}." for name in (stored.get("llm_int8_skip_modules") or () if is_nf4(stored) else ())]
    names: set[str] = set()
    for prefix, block in zip(architecture.block_names, architecture.blocks, strict=True):
        own = {f"{linear.name}.weight" for linear in block.find(Linear)}
        own |= {parameter.name for parameter in block.parameters() if asked and _is_stack(parameter)}
        kept = {name for name in own if any(part in f".{prefix}.{name}." for part in skipped)}
        for matmul in block.find(Matmul):  # its weights are stored alike
            together = {f"{linear.name}.weight" for linear in matmul.linears}
            kept |= together if together & kept else set()
        names |= {f"{prefix}.{name}" for name in own - kept}
    return frozenset(names)


def check_blocks(parameter: Parameter, tensor_ranks: int) -> None:
    """Blocks run along the rows of the whole matrix, and none may be cut."""
    rows, columns = parameter.share(tensor_ranks)
    runs = [height // tensor_ranks * columns for height in parameter.sections] or [rows * columns]
    if any(run % NF4_BLOCK for run in ([columns] if parameter.split == "columns" and tensor_ranks > 1 else runs)):
        remedy = "Use fewer tensor ranks" if tensor_ranks > 1 else "Remove this key"
        problem = f"needs whole blocks of {NF4_BLOCK}, but a rank's share of {parameter.name} is {(rows, columns)}"
        raise ConfigError("model.quantize", f"{problem}. {remedy}.")


def _is_stack(parameter: Parameter) -> bool:
    return parameter.role == "matrix" and len(parameter.shape) == 3 and min(parameter.shape) > 1
