import json
import socket
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from broadloom.report.history import read_starts
from tests.commands import Job, run, write_small_run

COMMAND = ["train", "run.yaml", "training.steps=60"]


def agent(*options):
    from torch.distributed.run import main

    main([*options, "-m", "broadloom", *COMMAND])


def losses(folder):
    return {(row := json.loads(line))["step"]: row["loss"] for line in (Path(folder) / "metrics.jsonl").open()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_two_nodes_restart_after_a_worker_is_killed_and_train_as_one_rank_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    write_small_run(tmp_path)
    run(*COMMAND, "output=alone")
    options = ["--nnodes=2", "--max-restarts=3", "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-id=test"]
    options.append(f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    with ExitStack() as stack:
        nodes = [stack.enter_context(Job(agent, *options, f"--rdzv-conf=is_host={node == 0}")) for node in range(2)]
        nodes[0].wait_until(lambda: any(Path().glob("run/checkpoints/step-*")))
        (worker,) = psutil.Process(nodes[1].process.pid).children()
        worker.kill()
        assert [node.wait().status for node in nodes] == [0, 0], nodes[0].stderr + nodes[1].stderr
    first, *_, last = read_starts(Path("run"))
    assert (first.step, last.ranks) == (0, 2) and last.step >= 3
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 60
    assert losses("run") == pytest.approx(losses("alone"), rel=1e-5)
    assert Path("run/model/model.safetensors").exists()
