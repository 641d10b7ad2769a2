import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from broadloom.comm.connect import connect
from broadloom.errors import BroadloomError
from broadloom.terminal import print_error
from broadloom.training.launch.local_ranks import run_on_local_ranks
from broadloom.training.launch.stopping import Stopper
from tests.commands import Job

pytestmark = pytest.mark.slow


def launch(body, ranks, *args, device="cpu", timeout_minutes=5):
    return Job(_launch, partial(_connected, body, args, device, timeout_minutes), ranks)


def _launch(job, ranks):
    try:
        run_on_local_ranks(job, ranks)
    except BroadloomError as error:
        print_error(error)
        sys.exit(1)


def _connected(body, args, device, timeout_minutes):
    with connect(device, timeout_minutes) as connection:
        body(connection, *args)


def say(text):
    os.write(1, f"{text}\n".encode())


def add_ranks(connection):
    total = connection.everyone.sum(torch.tensor(connection.everyone.rank + 1, device=connection.device))
    say(f"{total.item()} {connection.host.max(torch.tensor(connection.host.rank)).item()} {total.device.type}")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_jobs_at_once_each_join_their_own_ranks(device):
    with launch(add_ranks, 2, device=device) as first, launch(add_ranks, 3, device=device) as second:
        assert first.wait().stdout.splitlines() == [f"3 1 {device}"] * 2, first.stderr
        assert second.wait().stdout.splitlines() == [f"6 2 {device}"] * 3, second.stderr
    assert (first.status, second.status) == (0, 0)


def fail(connection, how):
    if how == "all":
        raise BroadloomError("the same everywhere")
    if connection.everyone.rank == 1:
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise BroadloomError("bad file") if how == "mistake" else ValueError("a bug")
    if connection.everyone.rank == 2:
        time.sleep(600)
    connection.everyone.sum(torch.zeros(1))


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("mistake", "error: rank 1 failed: bad file"),
        ("bug", "error: rank 1 failed: ValueError: a bug"),
        ("kill", "error: rank 1 was killed by SIGKILL"),
        ("all", "error: the same everywhere"),
    ],
)
def test_a_failure_ends_all_ranks_with_one_message(how, expected):
    with launch(fail, 3, how) as job:
        assert job.wait().status == 1
    assert job.stderr.splitlines()[-1].startswith(expected)
    assert job.stderr.count("error:") == 1
    assert ("Traceback" in job.stderr) == (how == "bug")


def read_from_a_dead_disk():
    time.sleep(600)


def stall(connection, how):
    connection.everyone.sum(torch.zeros(1))
    if connection.everyone.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP) if how == "frozen" else read_from_a_dead_disk()
    connection.everyone.sum(torch.zeros(1))


@pytest.mark.parametrize(("how", "expected"), [("frozen", "doesn't answer"), ("busy", "read_from_a_dead_disk")])
def test_a_stalled_rank_is_named_before_and_at_the_timeout(how, expected):
    with launch(stall, 2, how, timeout_minutes=0.06) as job:
        assert job.wait().status == 1
    first, last = job.stderr.splitlines()[0], job.stderr.splitlines()[-1]
    assert "rank 1" in first and expected in first and "gave up" not in first
    assert expected in last and "rank 0 gave up" in last


def step_until_stopped(connection, minutes=None):
    with Stopper(minutes if connection.host.rank else None) as stopper:
        stopper.defer_signals()
        say(f"pid {os.getpid()}")
        step = 1
        while not (reason := stopper.requested(connection.host)):
            step += 1
    say(f"stopped at {step} by {reason}")


def rank_processes(job):
    job.wait_until(lambda: job.stdout.count("pid") == 2)
    return [psutil.Process(int(line.split()[1])) for line in job.stdout.splitlines()]


@pytest.mark.parametrize(
    ("target", "number"), [("launcher", signal.SIGTERM), ("one rank", signal.SIGUSR1), ("terminal", signal.SIGINT)]
)
def test_a_signal_stops_all_ranks_at_the_same_step(target, number):
    with launch(step_until_stopped, 2) as job:
        rank = rank_processes(job)[1]
        os.kill({"launcher": job.process.pid, "one rank": rank.pid, "terminal": -job.process.pid}[target], number)
        assert job.wait().status == 0, job.stderr
    first, second = job.stdout.splitlines()[2:]
    assert first == second and "a signal" in first


def test_one_rank_out_of_time_stops_all():
    with launch(step_until_stopped, 2, 0.001) as job:
        first, second = (line for line in job.wait().stdout.splitlines() if "stopped" in line)
    assert first == second and "time limit" in first


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.skipif(not Path("/proc").exists(), reason="lists sockets through /proc")
def test_ranks_listen_on_loopback_and_die_with_the_launcher():
    with launch(step_until_stopped, 2) as job:
        ranks = rank_processes(job)
        processes = [psutil.Process(job.process.pid), *ranks]
        assert {it.laddr.ip for process in processes for it in process.net_connections()} <= {"127.0.0.1", "::1"}
        assert all(rank.net_connections() for rank in ranks)
        assert any(job.folder.glob("broadloom-*"))
        job.process.kill()
        deadline = time.monotonic() + 60
        while any(map(is_alive, ranks)):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        assert not any(job.folder.glob("broadloom-*"))
