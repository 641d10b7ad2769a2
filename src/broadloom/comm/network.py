"""What NCCL and Gloo must be told before they start. A variable that the user has set always wins."""

import ipaddress
import logging
import os
import resource
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from broadloom.errors import BroadloomError

logger = logging.getLogger(__name__)

Gather = Callable[[Any], list[Any]]
"""From this rank's JSON value to every rank's, in rank order."""

_GLOO_GROUPS = 2  # the host's and the saver's; each holds a socket for every other rank
_OTHER_FILES = 256


def node_name() -> str:
    """torchrun numbers its nodes, which tells them apart even where they have one hostname."""
    number = os.environ.get("GROUP_RANK")
    return f"node {number} ({socket.gethostname()})" if number else f"node {socket.gethostname()}"


def configure_nccl(device: torch.device, rank: int, gather: Gather) -> None:
    # A collective's kernels must start ahead of queued products, or they can't hide behind them.
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")
    if not torch.version.hip:
        # Communicators that run at once can deadlock unless every GPU starts their kernels in the host's order.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    # A launcher may show each rank only its own card, so counting the visible ones says nothing.
    places = gather([socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)])
    cards = Counter(map(tuple, places))
    if len(cards) == len(places):
        return
    logger.warning(f"{len(places)} ranks share {len(cards)} GPU(s). The results are right, but it is slow.")
    # NCCL refuses two ranks on one card unless each poses as a host of its own.
    posing = {"NCCL_HOSTID": f"{socket.gethostname()}-{rank}", "NCCL_NVLS_ENABLE": "0"}
    posing |= dict.fromkeys(("NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"), "1")
    if len({host for host, _ in cards}) == 1:
        posing["NCCL_SOCKET_IFNAME"] = "lo"
    for name, value in posing.items():
        os.environ.setdefault(name, value)


def configure_gloo(gather: Gather) -> None:
    """Gloo binds the hostname's address, which is often loopback. Give it the interface that reaches the others."""
    own = _source_address(master) if (master := os.environ.get("MASTER_ADDR")) else None
    addresses = gather(own)
    _allow_sockets(len(addresses))
    remote = [address for address in addresses if address and not ipaddress.ip_address(address).is_loopback]
    if not remote or os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    # The first node may reach itself over loopback, and then needs the way to another node.
    if interface := _interface_of(own if own in remote else _source_address(remote[0])):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _source_address(host: str) -> str | None:
    """The address from which this machine reaches `host`. Connecting a datagram socket sends nothing."""
    try:
        candidates = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        family, *_, address = min(candidates, key=lambda candidate: candidate[0] != socket.AF_INET)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)
            return probe.getsockname()[0]
    except OSError:
        return None


def _interface_of(address: str | None) -> str | None:
    import psutil

    held = psutil.net_if_addrs().items()
    return next((name for name, entries in held if any(entry.address == address for entry in entries)), None)


def _allow_sockets(ranks: int) -> None:
    """The usual soft limit of 1,024 open files is passed near 400 ranks, and a process may raise it by itself."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _GLOO_GROUPS * ranks + _OTHER_FILES
    wanted = 4 * needed  # NCCL has sockets too, and so has the rank that serves the store
    if hard != resource.RLIM_INFINITY:
        if hard < needed:
            raise BroadloomError(
                f"{ranks} ranks need {needed} open files each, and {socket.gethostname()} allows {hard}. "
                f"Raise the hard limit (ulimit -Hn) to {wanted}."
            )
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
