"""A change to the weights counts, or is refused. It is never dropped."""

import copy
from contextlib import nullcontext
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn

import broadloom
from broadloom import BroadloomError
from tests.dropin.loops import Net, assert_same_weights, compare, tokens
from tests.ranks import run_ranks


def whole(model):
    return broadloom.whole_weights(model) if hasattr(model, "no_sync") else nullcontext()


def write_by_name(model):
    with torch.no_grad():
        model.embedding.weight[3:].mul_(0.5)
    model.blocks[1].up.weight.data += 0.25
    model.blocks[4].down.weight.data = model.blocks[4].down.weight.data.flip(0)
    model.head.bias.data = torch.ones(37)


def writes_count():
    for zero, frozen in product((1, 2, 3), (False, True)):
        torch.manual_seed(0)
        plain = Net().requires_grad_(not frozen)
        sharded, losses = broadloom.shard(copy.deepcopy(plain), zero), ([], [])
        for model, found in zip((plain, sharded), losses, strict=True):
            found.append(model(tokens(0, 0)))
            with whole(model):
                write_by_name(model)
                found.append(model(tokens(0, 0)))
            found.append(model(tokens(0, 0)))
            with whole(model):  # undone before the end, as when an adapter is merged for one evaluation
                model.blocks[2].up.weight.data.neg_()
                found.append(model(tokens(0, 0)))
                model.blocks[2].up.weight.data.neg_()
            found.append(model(tokens(0, 0)))
            for parameter in model.parameters():
                parameter.data.copy_(parameter.data * 0.9)
            found.append(model.forward(tokens(0, 0)))
        torch.testing.assert_close(*losses)
        assert_same_weights(sharded, plain)


def train_on_written_weights(model, batch, step, rank):
    with whole(model):
        if rank == 0 or hasattr(model, "no_sync"):  # the plain model takes each rank's turn
            write_by_name(model)
        loss = model(batch)
        if step:
            loss.backward()
    if not step:
        loss.backward()


def one_rank_writes():
    model = broadloom.shard(Net(), zero=2)
    before = model(tokens(0, 0))
    with pytest.raises(BroadloomError, match=r"different values to head\.bias"), whole(model):
        bias = model.head.bias
        if dist.get_rank() == 0:
            bias.data[-1] = 9
    assert torch.equal(model(tokens(0, 0)), before)


def everything_on_two_ranks():
    writes_count()
    one_rank_writes()
    compare(backward=train_on_written_weights)


@pytest.mark.slow
def test_writes_give_the_plain_models_losses_gradients_and_weights():
    run_ranks(everything_on_two_ranks, 2)


def test_elements_that_were_not_written_keep_their_precision():
    plain = Net()
    model = broadloom.shard(copy.deepcopy(plain), dtype=torch.bfloat16)
    for each in (plain, model):
        with whole(each):
            each.blocks[0].up.weight.data[2] = 0.5
    torch.testing.assert_close(broadloom.full_state_dict(model), plain.state_dict(), rtol=0, atol=0)


def change_a_shard_and_run(model):
    next(model.blocks.parameters()).data.zero_()
    model(tokens(0, 0))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda model: setattr(model.embedding, "weight", nn.Parameter(torch.ones(37, 14))), "embedding.weight can't"),
        (lambda model: setattr(model.blocks[0].up, "bias", nn.Parameter(torch.ones(23))), "blocks.0.up.bias can't"),
        (lambda model: setattr(model.head.bias, "data", torch.ones(40)), "head.bias can't be replaced"),
        (change_a_shard_and_run, "Leave the context first"),
    ],
)
def test_writes_that_cannot_count_are_refused(write, message):
    model = broadloom.shard(Net())
    with pytest.raises(BroadloomError, match=message), whole(model):
        write(model)
