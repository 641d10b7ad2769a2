"""The type that a model's weights and activations have under each precision."""

import torch

from broadloom.config.schema import Precision
from broadloom.ops.cards import has_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}


def default_precision(device: torch.device) -> Precision:
    return "bf16" if has_bf16(device) else "fp32"
