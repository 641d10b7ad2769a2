"""What a card can run. Attention asks this under torch.compile too, so the environment is read once, at import."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from broadloom.errors import BroadloomError

VARIABLE = "BROADLOOM_KERNELS"
CHOICES = ("auto", "portable", "torch")  # all that suit the card; none that are only for Hopper; none at all


def _missing_tool() -> str | None:
    """Triton builds a small launcher in C for each kernel."""
    if find_spec("triton") is None:
        return "Triton isn't installed"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton finds no C compiler (install gcc, or name one in CC)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton finds no Python.h (install Python's headers, such as python3-dev)"
    return None


_KERNELS, _MISSING_TOOL = os.environ.get(VARIABLE) or "auto", _missing_tool()


def why_no_kernels(device: torch.device) -> str | None:
    """None if Triton's kernels run on this device."""
    if _KERNELS not in CHOICES:
        raise BroadloomError(f"The variable {VARIABLE} is {_KERNELS!r}. Set it to one of {', '.join(CHOICES)}.")
    if device.type != "cuda":
        return "this device isn't a GPU"
    if _KERNELS == "torch":
        return f"{VARIABLE} is torch"
    return _MISSING_TOOL if has_bf16(device) else "this card is older than Ampere"


def why_not_hopper(device: torch.device) -> str | None:
    """None if the kernels that are written and sized for Hopper run on this device."""
    if _nvidia_capability(device) != (9, 0):
        return "this device isn't a Hopper card"
    return None if _KERNELS == "auto" else f"{VARIABLE} is {_KERNELS}"


def is_hopper(device: torch.device) -> bool:
    return why_not_hopper(device) is None


def has_bf16(device: torch.device) -> bool:
    """Whether a GPU's matrix units take bf16."""
    return device.type == "cuda" and (_nvidia_capability(device) or (8, 0)) >= (8, 0)


def has_float8(device: torch.device) -> bool:
    return (_nvidia_capability(device) or (0, 0)) >= (8, 9)


def most_warps() -> int:
    """A program has at most 1,024 threads, and a warp of AMD's Instinct cards has 64."""
    return 16 if torch.version.hip else 32


def _nvidia_capability(device: torch.device) -> tuple[int, int] | None:
    """AMD's cards answer this call too, with numbers of their own: an MI200 says 9.0, as Hopper does."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else None
