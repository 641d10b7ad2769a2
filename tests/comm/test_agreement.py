import errno
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from broadloom import BroadloomError
from broadloom.comm.agreement import wait_for_first_rank
from broadloom.comm.group import Group
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow


def wait_past_the_timeout():
    def work():
        time.sleep(3.5)
        raise OSError(errno.ENOSPC, "No space left on device")

    dist.barrier()
    group = Group.of(dist.new_group(backend="gloo", timeout=timedelta(seconds=3)))
    with pytest.raises(BroadloomError, match="No space left"):
        wait_for_first_rank(group, work)


def test_a_long_export_outlasts_the_timeout_and_fails_on_all_ranks():
    run_ranks(wait_past_the_timeout, 2)
