import json
import os
import socket
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from broadloom.cli import main
from broadloom.comm.connect import RENDEZVOUS_VARIABLE
from broadloom.report.history import read_starts
from tests.commands import Job, run, write_small_run

pytestmark = pytest.mark.slow

AS_TYPED = ["-m", "broadloom"]
FORKED = ["--start-method=fork", "--run-path", find_spec("broadloom.__main__").origin]  # which imports nothing again
COMMAND = ["train", "run.yaml", "training.steps=40"]


def agent(*options):
    from torch.distributed import run as torchrun

    torchrun.main([*options, *COMMAND])


def losses(folder):
    return {(row := json.loads(line))["step"]: row["loss"] for line in (Path(folder) / "metrics.jsonl").open()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(
    ("nodes_left", "worker"), [(2, FORKED), (1, AS_TYPED)], ids=["a worker dies", "its node dies too"]
)
def test_two_nodes_restart_by_themselves_and_train_as_one_rank_does(tmp_path, monkeypatch, nodes_left, worker):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    write_small_run(tmp_path)
    run(*COMMAND, "output=alone")
    options = [
        f"--nnodes={nodes_left}:2",
        "--max-restarts=3",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-id=test",
    ]
    options.append(f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    patience = "keep_alive_interval=1,keep_alive_max_attempt=4,last_call_timeout=3" if nodes_left == 1 else ""
    with ExitStack() as stack:
        settings = [f"--rdzv-conf=is_host={node == 0},{patience}".rstrip(",") for node in range(2)]
        nodes = [stack.enter_context(Job(agent, *options, setting, *worker)) for setting in settings]
        nodes[0].wait_until(lambda: any(Path().glob("run/checkpoints/step-*")))
        (victim,) = psutil.Process(nodes[1].process.pid).children()
        if nodes_left == 1:
            nodes[1].process.kill()
        victim.kill()
        assert all(node.wait().status == 0 for node in nodes[:nodes_left]), nodes[0].stderr + nodes[1].stderr
    first, *_, last = read_starts(Path("run"))
    assert (first.step, first.ranks, last.ranks) == (0, 2, nodes_left) and last.step >= 3
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 40
    assert losses("run") == pytest.approx(losses("alone"), rel=1e-5)
    assert Path("run/model/model.safetensors").exists()


def node(number, store):
    os.environ.update(RANK=str(number), WORLD_SIZE="2", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    os.environ[RENDEZVOUS_VARIABLE] = store.as_uri()
    os.chdir(f"node-{number}")
    main(["train", "run.yaml", "output=../run", "training.steps=2"])


def test_separate_launchers_with_other_data_at_the_same_path_both_refuse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(2):
        (folder := tmp_path / f"node-{number}").mkdir()
        write_small_run(folder, documents=30 + number)
    with Job(node, 0, tmp_path / "store") as first, Job(node, 1, tmp_path / "store") as second:
        for job in (first, second):
            assert job.wait().status == 1 and "rank 1, differs in the training data" in job.stderr
    assert not Path("run").exists()
