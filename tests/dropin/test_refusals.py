"""What would silently train the wrong model raises instead."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import broadloom
from broadloom import BroadloomError
from broadloom.comm.link import emulated_link
from tests.dropin.loops import Block, Net, tokens
from tests.ranks import run_ranks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero": 0}, "zero must be"),
        ({"dtype": torch.float16}, "loss scaler"),
        ({"reduce_dtype": "bf16"}, "reduce_dtype must be"),
        ({"prefetch": -1}, "prefetch must be"),
        ({"keep_gathered": -1}, "keep_gathered must be"),
        ({"keep_gathered": True}, "zero=2 keeps them all"),
        ({"keep_gathered": [nn.Linear(2, 2)]}, "keep_gathered must be"),
        ({"keep_gathered": 1, "zero": 2}, "keeps every block"),
        ({"shard_ranks": 2}, "must divide"),
        ({"blocks": [nn.Conv1d]}, "Conv1d, which is nowhere"),
        ({"weights": "nowhere"}, "no weights at nowhere"),
    ],
)
def test_bad_options_leave_the_model_as_it_was(options, message):
    model = Net()
    with pytest.raises(BroadloomError, match=message):
        broadloom.shard(model, **options)
    assert model.head.weight.shape == (37, 14)


def step_with(kind):
    return lambda model: kind([p for p in model.parameters() if p.ndim == 2]).step(lambda: torch.zeros(()))


def add_a_layer(model):
    model.extra = nn.Linear(2, 2)
    torch.optim.SGD(model.parameters()).step()


def hook_a_gradient(model):
    model.head.bias.register_hook(torch.neg)
    model(tokens(0, 0))


def step_inside_no_sync(model):
    with model.no_sync():
        model(tokens(0, 0)).backward()
    torch.optim.SGD(model.parameters()).step()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (step_with(torch.optim.Adafactor), "Adafactor can't"),
        (step_with(torch.optim.Muon), "Muon can't"),
        (step_with(torch.optim.LBFGS), "LBFGS can't"),
        (broadloom.shard, "sharded already"),
        (copy.deepcopy, "can't be copied"),
        (lambda model: model.double()(tokens(0, 0)), "new memory"),
        (lambda model: model.requires_grad_()(tokens(0, 0)), "norm.weight was frozen"),
        (lambda model: broadloom.clip_grad_norm_(model.parameters(), 1.0), "isn't sharded"),
        (add_a_layer, "extra.weight was added"),
        (hook_a_gradient, "head.bias has a gradient hook"),
        (step_inside_no_sync, "aren't reduced yet"),
    ],
)
def test_misuse(misuse, message):
    model = Net()
    model.norm.requires_grad_(False)
    with pytest.raises(BroadloomError, match=message):
        misuse(broadloom.shard(model, zero=1))


def test_an_optimizer_can_be_vouched_for_and_other_models_are_left_alone():
    model = broadloom.shard(Net(), elementwise=[torch.optim.Adafactor])
    for each in (model, Net()):
        before = each.head.weight.clone()
        each(tokens(0, 0)).backward()
        step_with(torch.optim.Adafactor)(each)
        assert not torch.equal(each.head.weight, before)


def test_a_weight_that_has_left_its_slot_is_never_read():
    class Stashing(Block):
        def forward(self, x):
            self.stash = self.up(x).sum()
            return super().forward(x)

    model = broadloom.shard(Net(Stashing))
    model(tokens(0, 0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model.blocks[0].stash.backward()


def skip_different_layers():
    model = broadloom.shard(Net())
    with pytest.raises(BroadloomError, match="ran different blocks"):
        model(tokens(0, 0), order=[0, 1 + 2 * dist.get_rank(), 4]).backward()


@pytest.mark.slow
def test_ranks_that_run_different_blocks_are_told():
    run_ranks(skip_different_layers, 2)


def test_local_clipping_and_a_shards_state_dict_are_warned_of(caplog):
    with emulated_link(ranks=2):
        model = broadloom.shard(Net())
        optimizer = torch.optim.SGD(model.parameters())
        model(tokens(0, 0)).backward()
        broadloom.clip_grad_norm_(model, 1e-3)
        optimizer.step()
        broadloom.full_state_dict(model)
        assert not caplog.text
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
        model.state_dict()
    assert "broadloom.clip_grad_norm_" in caplog.text and "broadloom.full_state_dict" in caplog.text


def test_a_deleted_model_gives_its_memory_back():
    model = broadloom.shard(Net())
    model(tokens(0, 0)).backward()
    torch.optim.AdamW(model.parameters()).step()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
