"""Two nodes, each with its own folder, in which the same relative paths may hold other things."""

import os
import shutil
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import broadloom
from broadloom.comm.connect import Connection
from broadloom.comm.group import Group
from broadloom.doctor.examination import examine
from broadloom.errors import BroadloomError
from broadloom.training.launch import preflight
from broadloom.training.startup import inputs
from tests.checkpoint.runs import flip_byte
from tests.commands import write_small_run
from tests.ranks import run_ranks

SHARED = ["output=../both-nodes", "model={pretrained: base/model}", "training.steps=1"]


def refusal(*overrides, command=broadloom.train):
    try:
        command(broadloom.load_config("run.yaml", [*SHARED, *overrides]))
    except BroadloomError as error:
        return str(error)


def try_each_difference(root):
    rank = dist.get_rank()
    os.environ["GROUP_RANK"] = str(rank)
    os.chdir(root / f"node-{rank}")
    preflight.DISK_PATIENCE_SECONDS, version = 0, torch.__version__
    found = {
        "config": refusal(f"optimizer.lr={1 + rank}"),
        "data": refusal("data.train=other.txt"),
        "weights": refusal("model.pretrained=other/model"),
        "disk": refusal("output=own"),
        "doctor": refusal("output=own", command=examine),
    }
    torch.__version__ += "rc" * rank
    found["version"], torch.__version__ = refusal(), version
    found["wrote"] = Path("../both-nodes/config.yaml").exists() or Path("own").exists()
    dist.barrier()
    found["moved"] = refusal(f"data.train={Path('corpus.jsonl').absolute()}", f"data.cache=cache-{rank}")

    # A download that outlasts the timeout of a collective.
    dist.barrier()
    host = Group.of(dist.new_group(backend="gloo", timeout=timedelta(seconds=3)))
    inputs.weights_fingerprint = lambda name: time.sleep(3.5 * (rank == 0))
    config = broadloom.load_config("run.yaml", [*SHARED, "output=new"])
    inputs.Inputs(config, Connection(torch.device("cpu"), host, host)).prepare()
    return found


@pytest.mark.slow
def test_nodes_that_differ_or_share_no_disk_are_named_before_anything_is_written(tmp_path, monkeypatch):
    (first := tmp_path / "node-0").mkdir()
    monkeypatch.chdir(first)
    write_small_run(first, documents=20)
    broadloom.train("run.yaml", ["output=base", "training.steps=1"])
    shutil.copytree("base", "other")
    second = shutil.copytree(first, tmp_path / "node-1")
    flip_byte(second / "other/model/model.safetensors")
    for folder, text in ((first, "one text " * 20), (second, "one test " * 20)):
        (folder / "other.txt").write_text(text)

    found, on_the_second = run_ranks(try_each_difference, 2, tmp_path)
    assert found == on_the_second
    differences = {
        "config": "the config's optimizer.lr: 2.0, against 1.0 on node 0",
        "data": "the training data",
        "weights": "the weights of model.pretrained",
        "version": "torch's version",
    }
    for case, what in differences.items():
        _, line, _ = found[case].splitlines()
        assert line.startswith("  node 1 (") and f"rank 1, differs in {what}" in line
    assert all("all nodes share, but node 1 (" in found[case] for case in ("disk", "doctor"))
    assert not found["wrote"] and found["moved"] is None and (tmp_path / "both-nodes/model").exists()
