import os
import re
import runpy
import socket
from pathlib import Path

import pytest

from tests.commands import Job

EXAMPLE = Path(__file__).parents[2] / "examples" / "shard" / "train.py"


def as_torchrun_would(rank, port):
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
    runpy.run_path(str(EXAMPLE), run_name="__main__")


@pytest.mark.slow
def test_the_example_learns_with_only_torchruns_variables():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    with Job(as_torchrun_would, "0", port) as first, Job(as_torchrun_would, "1", port) as second:
        assert (first.wait().status, second.wait().status) == (0, 0), first.stderr + second.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", first.stdout)]
    assert losses[-1] < losses[0] < 5 and "All keys matched" in first.stdout
