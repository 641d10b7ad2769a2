"""The type that a model's weights and activations have under each precision."""

import torch

from broadloom.config.schema import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}


def default_precision(device: torch.device) -> Precision:
    return "bf16" if device.type == "cuda" else "fp32"
