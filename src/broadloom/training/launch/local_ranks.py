"""Run a job on several ranks of this machine, and end them all when one fails."""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from broadloom.comm.connect import RENDEZVOUS_VARIABLE
from broadloom.errors import BroadloomError, ConfigError, RankError, summary
from broadloom.terminal import printable, show_log
from broadloom.training.launch.stopping import STOP_SIGNALS, handling

_GRACE_SECONDS = 2  # after one rank fails, for the others to say whether they met the same problem


@dataclass(frozen=True)
class _Failure:
    error: BroadloomError
    trace: str = ""  # only for a bug


@dataclass
class _Rank:
    number: int
    process: BaseProcess
    pipe: Connection
    failure: _Failure | None = None


def run_on_local_ranks(job: Callable[[], object], count: int) -> None:
    """Call `job` in `count` processes that `connect` will join. They meet in a file and listen on loopback only."""
    # A fork shares the torch that is already imported, but CUDA and macOS's libraries don't survive one.
    context: Any = multiprocessing.get_context(
        "fork" if sys.platform == "linux" and not torch.cuda.is_initialized() else "spawn"
    )
    ranks: list[_Rank] = []
    relay = _Relay(ranks)
    with tempfile.TemporaryDirectory(prefix="broadloom-") as folder:
        try:
            for number in range(count):
                reader, writer = context.Pipe(duplex=False)
                variables = _variables(number, count, Path(folder))
                process = context.Process(
                    target=_run_rank, args=(job, variables, writer, folder), name=f"rank {number}"
                )
                process.start()
                writer.close()
                ranks.append(_Rank(number, process, reader))
            with handling(STOP_SIGNALS, relay):
                failed = _supervise(ranks)
        finally:
            for rank in ranks:
                rank.process.kill()
            for rank in ranks:
                rank.process.join()
    if failed:
        raise KeyboardInterrupt if relay.interrupted and not any(it.failure for it in failed) else _cause(failed, count)


def _variables(rank: int, count: int, folder: Path) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        RENDEZVOUS_VARIABLE: f"file://{folder}/store",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // count)),
    }


def _run_rank(job: Callable[[], object], variables: dict[str, str], pipe: Connection, folder: str) -> None:
    os.environ.update(variables)
    # Ctrl-C reaches the whole process group. The launcher counts the presses and relays them.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    threading.Thread(target=_die_with_parent, args=(folder,), daemon=True).start()
    show_log()
    try:
        torch.set_num_threads(int(variables["OMP_NUM_THREADS"].split(",")[0]))
        job()
        return
    except BroadloomError as error:
        pipe.send(_Failure(error))
    except OSError as error:
        pipe.send(_Failure(BroadloomError(str(error))))
    except Exception as error:
        pipe.send(_Failure(BroadloomError(summary(error)), traceback.format_exc()))
    os._exit(1)  # a normal exit would wait for collectives that never finish


def _die_with_parent(folder: str) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    # Its sentinel would stay open in ranks that were forked later.
    while os.getppid() == parent.pid:
        time.sleep(0.1)
    shutil.rmtree(folder, ignore_errors=True)  # a parent that was killed couldn't
    os._exit(1)


@dataclass
class _Relay:
    ranks: list[_Rank]
    interrupted: bool = False

    def __call__(self, number: int) -> None:
        if number == signal.SIGINT:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted, number = True, signal.SIGTERM
        for rank in self.ranks:
            if rank.process.pid and rank.process.exitcode is None:
                os.kill(rank.process.pid, number)


def _supervise(ranks: list[_Rank]) -> list[_Rank]:
    """Wait until all ranks are done or one has failed, and return those that failed."""
    running, failed, deadline = list(ranks), [], float("inf")
    while running and time.monotonic() < deadline:
        # Polled too, because workers that a dead rank leaves behind keep its pipe open.
        wait([rank.pipe for rank in running], timeout=0.1)
        for rank in [rank for rank in running if rank.pipe.poll() or rank.process.exitcode is not None]:
            running.remove(rank)
            rank.failure = _read_failure(rank.pipe)
            rank.process.join()
            if rank.process.exitcode != 0:
                failed.append(rank)
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return failed


def _read_failure(pipe: Connection) -> _Failure | None:
    try:
        return pipe.recv() if pipe.poll() else None
    except EOFError:
        return None


def _cause(failed: list[_Rank], count: int) -> BroadloomError:
    """The error to show, of the several that one failure sets off."""
    failures = {rank.number: rank.failure for rank in failed if rank.failure}
    for rank in failed:
        code = rank.process.exitcode or 0
        if code < 0:
            hint = " The system does that when it runs out of memory." if code == -signal.SIGKILL else ""
            return RankError(f"rank {rank.number} was killed by {signal.Signals(-code).name}.{hint}")
    if not failures:
        return RankError(f"rank {failed[0].number} exited with status {failed[0].process.exitcode}.")
    number, first = min(failures.items(), key=lambda entry: isinstance(entry[1].error, RankError))
    print(printable(first.trace), end="", file=sys.stderr)
    shared = sum(str(failure.error) == str(first.error) for failure in failures.values()) == count
    if shared or isinstance(first.error, RankError | ConfigError):
        first.error.__notes__ = []
        return first.error
    return RankError(f"rank {number} failed: {first.error}")
