"""Weights get into a sharded model, and out of it, with no rank holding them all."""

import copy
import errno
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import broadloom
from broadloom import BroadloomError
from broadloom.dropin.state import saving
from tests.dropin.loops import Block, Net, adamw, assert_same_weights, tokens
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow


def train(folder, stop, resume, **options):
    """Twelve batches a step on any number of ranks. Returns the mean loss of each step that it takes."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(resume)
    model = Net(layers=3, tied=True)
    model.blocks[1].up.requires_grad_(False)
    optimizer = adamw(broadloom.shard(model, **options))
    schedule, done, losses = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3]), 0, []
    if resume:
        extra = broadloom.load_sharded(folder, model, optimizer)
        schedule.load_state_dict(extra["schedule"])
        done = extra["done"]
    for step in range(done, stop):
        loss = model(torch.cat([tokens(step, part) for part in range(rank, 12, ranks)]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        if step < 2 and not resume:
            broadloom.save_sharded(folder, model, optimizer, {"done": step + 1, "schedule": schedule.state_dict()})
    return losses


def resume_in_pairs(folder):
    return train(folder, 5, resume=True, zero=2, shard_ranks=2)


def test_a_save_on_four_ranks_resumes_on_three_on_one_and_in_pairs(tmp_path):
    unbroken = torch.tensor(run_ranks(train, 4, tmp_path, 5, False)).mean(0)
    assert len(list(tmp_path.iterdir())) == 5  # the first save's files are gone
    on_one = [train(tmp_path, 5, resume=True, zero=1)]
    for losses in (run_ranks(train, 3, tmp_path, 5, True), on_one, run_ranks(resume_in_pairs, 4, tmp_path)):
        torch.testing.assert_close(torch.tensor(losses).mean(0), unbroken[2:], rtol=1e-6, atol=0)


def fill_the_disk_of_rank_one(folder):
    model = broadloom.shard(Net())
    broadloom.save_sharded(folder, model, extra="first")

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if dist.get_rank() == 1:
        saving.save_file = fail
    with pytest.raises(BroadloomError, match="No space" if dist.get_rank() == 1 else "rank 1 failed"):
        broadloom.save_sharded(folder, model, extra="second")
    assert broadloom.load_sharded(folder, model) == "first"
    if dist.get_rank() == 0:
        (last,) = (path for path in folder.glob("shard-00001-*"))
        last.write_bytes(last.read_bytes()[:-1] + b"?")
    dist.barrier()
    with pytest.raises(BroadloomError, match="its checksum" if dist.get_rank() == 1 else "rank 1 failed"):
        broadloom.load_sharded(folder, model)


def test_a_failed_save_or_load_raises_everywhere_and_the_last_save_is_kept(tmp_path):
    run_ranks(fill_the_disk_of_rank_one, 2, tmp_path)


def test_a_save_of_the_first_release_loads():
    """Two ranks wrote it, after one step from weights that count upwards, with gradients of three times that."""
    model = broadloom.shard(nn.Sequential(nn.Linear(9, 17), nn.Linear(17, 3)))
    optimizer = torch.optim.SGD(model.parameters())
    assert broadloom.load_sharded(Path(__file__).parent / "samples/without-checksums", model, optimizer) == {"step": 1}
    for parameter in model.parameters():
        counting = torch.arange(parameter.numel()).view(parameter.shape)
        assert torch.equal(parameter, -2.0 * counting)
        assert torch.equal(optimizer.state[parameter]["momentum_buffer"], 3.0 * counting)


def edit_manifest(folder, **changes):
    path = folder / "shards.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_a_bit(folder):
    path = max(folder.glob("*.safetensors"))
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "shards.json").unlink(), "never finished"),
        (lambda folder: next(folder.glob("*.safetensors")).write_bytes(b"cut"), "match its checksum"),
        (flip_a_bit, r"safetensors is damaged: it doesn't match its checksum"),
        (lambda folder: edit_manifest(folder, shards=2), r"json is damaged: it doesn't match its checksum"),
        (lambda folder: edit_manifest(folder, format_version=2), "Upgrade"),
        (lambda folder: edit_manifest(folder, save="../elsewhere"), "damaged at save"),
        (lambda folder: edit_manifest(folder, rest=3), "damaged"),
        (lambda folder: broadloom.save_sharded(folder, broadloom.shard(Net(layers=4))), "blocks.4.gain is missing"),
        (lambda folder: broadloom.save_sharded(folder, broadloom.shard(Net())), "without an optimizer"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(tmp_path, damage, message):
    saved, model = broadloom.shard(Net()), broadloom.shard(Net())
    broadloom.save_sharded(tmp_path, saved, adamw(saved))
    damage(tmp_path)
    before = broadloom.full_state_dict(model)
    with pytest.raises(BroadloomError, match=message):
        broadloom.load_sharded(tmp_path, model, adamw(model))
    torch.testing.assert_close(broadloom.full_state_dict(model), before, rtol=0, atol=0)


def ways_in(file):
    torch.manual_seed(0)
    plain = Net(tied=True)
    if dist.get_rank() == 0:
        save_file({name: weight.detach() for name, weight in plain.named_parameters()}, file)
    dist.barrier()
    torch.manual_seed(1 + dist.get_rank())
    with torch.device("meta"):
        from_file, elsewhere = Net(tied=True), Net(tied=True)
    from_file.blocks[1] = checkpoint_wrapper(from_file.blocks[1])  # whose weights have other names in a state dict
    from_rank_zero = copy.deepcopy(plain) if dist.get_rank() == 0 else elsewhere
    from_dict = broadloom.shard(Net(tied=True), zero=1, dtype=torch.float32)
    from_dict(tokens(0, 0))
    from_dict.load_state_dict(plain.state_dict())
    for model in (broadloom.shard(from_file, weights=file), broadloom.shard(from_rank_zero), from_dict):
        assert model.head.weight is model.embedding.weight
        assert_same_weights(model, plain)
        torch.testing.assert_close(model(tokens(0, 0)), plain(tokens(0, 0)))


def test_weights_come_from_a_file_from_rank_zero_or_from_a_state_dict(tmp_path):
    run_ranks(ways_in, 3, tmp_path / "weights.safetensors")


def test_a_meta_model_is_whole_one_block_at_a_time():
    with torch.device("meta"):
        model = Net()
    shapes = {name: parameter.shape for name, parameter in model.blocks.named_parameters() if parameter.ndim == 2}
    most = 0

    def init(module):
        nonlocal most
        real = [name for name, p in model.blocks.named_parameters() if not p.is_meta and p.shape == shapes.get(name)]
        most = max(most, len(real))
        for parameter in module.parameters(recurse=False):
            nn.init.constant_(parameter, 3.0)

    optimizer = torch.optim.SGD(model.parameters())
    broadloom.shard(model, init=init, device="cpu")
    assert most == 2
    assert all((parameter == 3).all() for parameter in optimizer.param_groups[0]["params"])


def test_a_meta_weight_that_nothing_sets_is_refused():
    class Unset(Block):
        reset_parameters = None

    with torch.device("meta"):
        model = Net(Unset)
    with pytest.raises(BroadloomError, match=r"blocks\.0\.gain is on the meta device"):
        broadloom.shard(model, device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("head.bias"), "has no head.bias"),
        (lambda state: state.update({"head.bias": torch.ones(2)}), r"head.bias is \[2\]"),
    ],
)
def test_another_models_weights_are_refused_before_anything_changes(tmp_path, change, message):
    model = Net()
    state = model.state_dict()
    change(state)
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(BroadloomError, match=message):
        broadloom.shard(model, weights=tmp_path)
    assert model.head.weight.shape == (37, 14)
