import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(("capability", "shared_bytes"), [(86, 101_376), (90, 232_448)])
def test_the_kernels_compile_and_fit_shared_memory(capability, shared_bytes):
    """In a process of its own, since Triton decides at import whether it compiles or interprets."""
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    job = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    kernels = [json.loads(line) for line in job.stdout.splitlines()]
    assert [kernel["tma"] for kernel in kernels] == [capability == 90] * 4 + [False]
    assert max(kernel["shared"] for kernel in kernels) <= shared_bytes
    assert not any(kernel["wrong"] for kernel in kernels)
