"""Host work that is spread over ranks, and succeeds or fails on all of them together."""

import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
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


@contextmanager
def unhurried(group: Group) -> Iterator[None]:
    """For work that may outlast a collective's timeout on some ranks, and that doesn't use `group` itself.

    A thread on each rank meets the others every second, until all have left the block.
    """
    if group.size == 1:
        yield
        return
    done = threading.Event()

    def meet() -> None:
        with suppress(RuntimeError):  # a rank is gone, as the next collective will find
            while int(group.max(torch.tensor(int(not done.wait(1))))):
                continue

    thread = threading.Thread(target=meet, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
    thread.join()


def wait_for_first_rank(group: Group, work: Callable[[], Any]) -> Any:
    """`on_first_rank`, for work that may outlast a collective's timeout."""
    outcome: Future[Any] = Future()
    with unhurried(group):
        try:
            outcome.set_result(work() if group.rank == 0 else None)
        except Exception as error:
            outcome.set_exception(error)
    return on_first_rank(group, outcome.result)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error) if isinstance(error, BroadloomError) else repr(error)
