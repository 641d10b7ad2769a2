import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from broadloom.comm.group import Group
from broadloom.comm.link import emulated_link
from broadloom.errors import BroadloomError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [3, 64, 700_008])
def test_collectives_write_the_ranks_own_values_and_count_ring_volumes(device, length):
    with emulated_link(ranks=4, rank=2, gigabytes_per_second=1.0, latency=1e-6) as link:
        group = Group.of(dist.group.WORLD)
        part = torch.randn(length, device=device).bfloat16()
        whole = group.all_gather(part.new_full((4, length), torch.nan), part)
        assert torch.equal(whole, part.expand(4, -1))
        assert link.traffic.bytes == 3 * part.nbytes

        whole.normal_()
        assert torch.equal(group.reduce_scatter(part, whole), whole[2])
        assert torch.equal(group.all_to_all(whole), whole)
        assert torch.equal(group.all_gather(whole, whole[2]), part.expand(4, -1))
        group.sum(whole)
        assert link.traffic.bytes == (4 * 3 + 6) * part.nbytes
        assert link.traffic.seconds == pytest.approx(5e-6 + link.traffic.bytes / 1e9)
    assert not dist.is_initialized()


@pytest.mark.parametrize("device", DEVICES)
def test_subgroups_messages_and_objects(device):
    with emulated_link(ranks=8, rank=5):
        assert dist.new_group([0, 1]) == dist.GroupMember.NON_GROUP_MEMBER
        pair = dist.new_group([1, 5])
        assert (pair.rank(), pair.size()) == (1, 2)
        received = torch.full((1000,), torch.nan, device=device)
        messages = [dist.P2POp(dist.isend, received.clone(), 1, pair), dist.P2POp(dist.irecv, received, 1, pair)]
        for work in dist.batch_isend_irecv(messages):
            work.wait()
        assert 0.8 < received.std() < 1.2
        names = [None] * 8
        dist.all_gather_object(names, "five")
        assert names == ["five"] * 8
        dist.barrier()


def test_transfers_queue_on_one_link_unless_the_delay_is_off():
    with emulated_link(ranks=2, gigabytes_per_second=1e-9) as link:
        other = dist.new_group([0, 1])
        assert not dist.broadcast(torch.ones(1000), 0, async_op=True).is_completed()
        link.gigabytes_per_second = 1e9
        assert not dist.broadcast(torch.ones(1), 0, other, async_op=True).is_completed()
    with emulated_link(ranks=2, gigabytes_per_second=1e-9) as link:
        link.delayed = False
        assert dist.broadcast(torch.ones(1000), 0, async_op=True).is_completed()


@pytest.mark.gpu
def test_the_device_waits_for_a_transfer_and_the_host_does_not():
    with emulated_link(ranks=2, latency=0.0) as link:
        tensor = torch.ones(1, device="cuda")
        dist.all_reduce(tensor)
        link.latency, start = 1.0, time.monotonic()
        dist.all_reduce(tensor)
        assert not torch.cuda.current_stream().record_event().query()
        torch.cuda.synchronize()
        assert time.monotonic() - start > 0.9


@pytest.mark.parametrize("device", DEVICES)
def test_fsdp2_trains_on_a_device_mesh(device):
    from torch.distributed.fsdp import fully_shard

    with emulated_link(ranks=8, rank=3) as link:
        mesh = dist.device_mesh.init_device_mesh(device, (2, 4), mesh_dim_names=("replicas", "shards"))
        model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        model(torch.randn(4, 16, device=device)).square().mean().backward()
        assert 0 < nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor() < torch.inf
        assert link.traffic.transfers >= 8


@pytest.mark.parametrize(
    ("options", "message"), [({"rank": 4}, "no rank 4"), ({"gigabytes_per_second": 0}, "above zero")]
)
def test_impossible_links_are_refused(options, message):
    with pytest.raises(BroadloomError, match=message), emulated_link(4, **options):
        pass


@pytest.mark.parametrize("device", DEVICES)
def test_the_link_obeys_nccls_settings(device, monkeypatch):
    with emulated_link(4, gigabytes_per_second=700) as link:
        assert (link.channels, link.cluster) == (32, 4)
    monkeypatch.setenv("NCCL_MAX_CTAS", "6")
    monkeypatch.setenv("NCCL_CGA_CLUSTER_SIZE", "1")
    with emulated_link(4) as link:
        part = torch.randn(2**18, device=device)
        assert torch.equal(Group.of(dist.group.WORLD).all_gather(part.new_empty(4, 2**18), part), part.expand(4, -1))
        assert (link.channels, link.cluster) == (6, 1)
    monkeypatch.setenv("NCCL_MAX_CTAS", "many")
    with pytest.raises(BroadloomError, match="NCCL_MAX_CTAS is 'many'"), emulated_link(4):
        pass
