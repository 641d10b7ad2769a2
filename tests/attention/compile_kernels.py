"""Compiles the kernels of a forward and a backward pass for a GPU that isn't here. Run with a compute capability."""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from broadloom.attention import LocalStride
from broadloom.attention.kernels import choice, launch
from broadloom.attention.kernels.hopper import launch as hopper
from broadloom.attention.mask import Mask

CAPABILITY = int(sys.argv[1])


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)


def overwrites_operand(sass):
    """Whether the registers that hold a worker's own rows also take the operand of a later product."""
    own = set()
    for line in sass.splitlines():
        if "LDSM" in line:
            own.clear()
        elif product := re.search(r"HGMMA\S* R\d+, (R\d+), \S+?(\.tnspB)?,", line):
            if not product[2]:
                own.add(product[1])
            elif product[1] in own:
                return True
    return False


def compile_only(self, *arguments, warmup, _run=JITFunction.run, **options):
    kernel = _run(self, *arguments, warmup=True, **options)
    sass = kernel.asm["sass"]
    print(json.dumps({"shared": kernel.metadata.shared, "tma": "UTMALDG" in sass, "wrong": overwrites_operand(sass)}))


triton.runtime.driver.set_active(Driver())
JITFunction.run = compile_only
choice.is_hopper = lambda device: CAPABILITY == 90
hopper._multiprocessors = lambda device: 132

q, k, v = torch.empty(1, 512, 8, 128, dtype=torch.bfloat16).split([4, 2, 2], dim=2)
mask = Mask(LocalStride(local_blocks=4, stride=2), None, 0, 2)
launch.backward(q, q, k, v, *launch.forward(q, k, v, None, mask, 0.1), None, mask, 0.1)
