"""File work that is spread over ranks, and succeeds or fails on all of them together."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from broadloom.comm.group import Group
from broadloom.errors import BroadloomError


def exchange(group: Group, value: Any) -> list[Any]:
    """Every rank's JSON value, in rank order."""
    content = json.dumps(value).encode()
    width = int(group.max(torch.tensor(len(content))))
    own = torch.frombuffer(bytearray(content.ljust(width)), dtype=torch.uint8)
    rows = group.all_gather(torch.empty(group.size, width, dtype=torch.uint8), own)
    return [json.loads(row.tobytes()) for row in rows.numpy()]


def on_every_rank(group: Group, work: Callable[[], Any]) -> list[Any]:
    """Every rank's result. If one rank's work raises, every rank raises its cause."""
    try:
        result = work()
    except Exception as error:
        exchange(group, {"error": _describe(error)})
        if isinstance(error, OSError):
            raise BroadloomError(_describe(error)) from error
        raise
    outcomes = exchange(group, {"result": result})
    for rank, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise BroadloomError(outcome["error"] if rank == 0 else f"On rank {rank}: {outcome['error']}")
    return [outcome["result"] for outcome in outcomes]


def on_first_rank(group: Group, work: Callable[[], Any]) -> Any:
    """The first rank's result, on every rank."""
    return on_every_rank(group, work if group.rank == 0 else lambda: None)[0]


def wait_for_first_rank(group: Group, work: Callable[[], None]) -> None:
    """For work that may outlast a collective's timeout. The ranks meet every second until it is done."""
    if group.size == 1:
        return work()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work if group.rank == 0 else lambda: None)
        while int(group.max(torch.tensor(len(wait([future], timeout=1).not_done)))):
            continue
    return on_first_rank(group, future.result)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, BroadloomError) else repr(error)
