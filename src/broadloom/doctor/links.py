"""What the real collectives sustain. Every rank calls each of these together."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from broadloom.comm.connect import Connection
from broadloom.comm.group import Group
from broadloom.doctor.machine import seconds_for
from broadloom.errors import BroadloomError

Nodes = list[list[int]]  # the ranks of each
_TIMES = 5


def _elements(device: torch.device) -> int:
    """Of a message that is large enough to fill a link."""
    return 2**26 if device.type == "cuda" else 2**20


def _seconds(work: Callable[[], object], device: torch.device, times: int = _TIMES) -> float:
    seconds_for(work, device, 2)  # opens the connections, and lets late ranks catch up
    return seconds_for(work, device, times)


def latency_us(connection: Connection) -> float:
    number = torch.zeros(1, device=connection.device)
    return 1e6 * _seconds(lambda: connection.everyone.sum(number), connection.device, 10 * _TIMES)


def ring_gbs(group: Group, device: torch.device) -> dict[str, float]:
    """What a gather and a reduce-scatter move into each rank in a second. Their results are checked too."""
    part = torch.full((_elements(device) // group.size,), float(group.rank), device=device)
    whole, summed = part.new_empty(group.size, len(part)), torch.empty_like(part)
    seconds = {
        "all_gather_gbs": _seconds(lambda: group.all_gather(whole, part), device),
        "reduce_scatter_gbs": _seconds(lambda: group.reduce_scatter(summed, whole), device),
    }
    if not (torch.arange(group.size, device=device) == whole.T).all() or not summed.equal(part * group.size):
        raise BroadloomError("A collective gave a wrong result. Run again with NCCL_DEBUG=INFO, and check the links.")
    return {name: (whole.nbytes - part.nbytes) / each / 1e9 for name, each in seconds.items()}


def node_link_gbs(connection: Connection, nodes: Nodes) -> float | None:
    """A gather among the ranks of this rank's node."""
    group = Group.of(dist.new_subgroups_by_enumeration(nodes)[0])
    return ring_gbs(group, connection.device)["all_gather_gbs"] if group.size > 1 else None


def network_gbs(connection: Connection, nodes: Nodes) -> float | None:
    """A swap with this rank's like on the node before, and on the node after.

    The faster one counts, so that with three nodes or more a bad adapter slows only its own rank's figure.
    """
    rank, handle = connection.everyone.rank, connection.everyone.handle
    node, place = next((node, ranks.index(rank)) for node, ranks in enumerate(nodes) if rank in ranks)
    sent, received = torch.zeros(2, _elements(connection.device), device=connection.device)

    def swap(peer: int) -> None:
        transfers = [dist.P2POp(dist.isend, sent, peer, handle), dist.P2POp(dist.irecv, received, peer, handle)]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()

    rates = []
    for pairs in _rounds(len(nodes)):
        other = next((b if a == node else a for a, b in pairs if node in (a, b)), None)
        if other is not None and place < len(nodes[other]):
            rates.append(sent.nbytes / _seconds(partial(swap, nodes[other][place]), connection.device) / 1e9)
    return max(rates, default=None)


def _rounds(nodes: int) -> list[list[tuple[int, int]]]:
    """All pairs of neighbours in a ring, in rounds in which no node has two partners."""
    line = [(node, node + 1) for node in range(nodes - 1)]
    return [line[::2], line[1::2], [(nodes - 1, 0)] * (nodes > 2)]
