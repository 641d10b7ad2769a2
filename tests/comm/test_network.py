"""A cluster's cards, addresses and limits are stood in for. Nothing here opens a connection."""

import os
import resource
from types import SimpleNamespace

import psutil
import pytest
import torch

from broadloom.comm import group, network
from broadloom.comm.group import Group
from broadloom.errors import BroadloomError

INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ib0": "192.0.2.1"}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "first", "LOCAL_WORLD_SIZE": "2"})


def nccl_variables(monkeypatch, other_card):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    network.configure_nccl(torch.device("cuda", 0), 0, lambda own: [own, [own[0], other_card]])
    return {name.removeprefix("NCCL_"): value for name, value in os.environ.items() if name.startswith("NCCL_")}


def test_ranks_that_each_see_only_their_own_card_keep_their_fast_links(monkeypatch):
    assert nccl_variables(monkeypatch, other_card="b") == {"LAUNCH_ORDER_IMPLICIT": "1"}


def test_ranks_on_one_card_pose_as_hosts_and_the_users_settings_stay(monkeypatch):
    os.environ["NCCL_IB_DISABLE"] = "0"
    variables = nccl_variables(monkeypatch, other_card="a")
    assert variables["HOSTID"].endswith("-0") and (variables["P2P_DISABLE"], variables["IB_DISABLE"]) == ("1", "0")


@pytest.mark.parametrize(
    ("to_first", "other", "given", "expected"),
    [
        ("192.0.2.1", "127.0.0.1", None, "ib0"),
        ("127.0.0.1", "192.0.2.2", None, "ib0"),
        ("127.0.0.1", "127.0.0.1", None, None),
        ("192.0.2.1", "192.0.2.2", "eth7", "eth7"),
    ],
    ids=["a later node", "the first node, whose name is loopback", "one machine", "the user's choice"],
)
def test_gloo_takes_the_interface_that_reaches_the_other_nodes(monkeypatch, to_first, other, given, expected):
    held = {name: [SimpleNamespace(address=address)] for name, address in INTERFACES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: held)
    monkeypatch.setattr(network, "_source_address", {"first": to_first, "192.0.2.2": "192.0.2.1"}.get)
    os.environ.update({"GLOO_SOCKET_IFNAME": given} if given else {})
    network.configure_gloo(lambda own: [own, other])
    assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


def test_a_large_job_raises_its_limit_on_open_files_or_says_that_it_cannot(monkeypatch):
    del os.environ["MASTER_ADDR"]
    limits = [(1024, 4096)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, pair: limits.append(pair))
    network.configure_gloo(lambda own: [own] * 512)
    assert limits[-1] == (4096, 4096)
    with pytest.raises(BroadloomError, match=r"2048 ranks need 4352 open files.*ulimit -Hn"):
        network.configure_gloo(lambda own: [own] * 2048)


def test_nccl_is_made_to_allocate_for_small_and_large_messages(monkeypatch):
    calls = []
    monkeypatch.setattr(group.dist, "get_backend", lambda _: "nccl")
    monkeypatch.setattr(group.dist, "all_reduce", lambda whole, **_: calls.append(("sum", whole.numel())))
    monkeypatch.setattr(group, "_all_gather", lambda whole, _, group: calls.append(("gather", len(whole))))
    monkeypatch.setattr(group, "_reduce_scatter", lambda _, whole, group: calls.append(("scatter", len(whole))))
    Group(None, 0, 4).allocate_buffers(torch.device("cpu"))
    assert set(calls) == {(name, size) for name in ("sum", "gather", "scatter") for size in (4, 2**22)}
