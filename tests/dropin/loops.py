"""Run one loop on a plain model and on a sharded one, and compare every gradient and the final weights."""

import copy
import random

import torch
import torch.distributed as dist
from torch import nn

import broadloom
from broadloom.comm.streams import SideStream
from broadloom.dropin import direct
from broadloom.dropin.gathering import Gatherer
from broadloom.dropin.reducing import Reducer
from broadloom.dropin.runtime import Runtime

VOCABULARY, WIDTH = 37, 14


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 23), nn.Linear(23, WIDTH, bias=False)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def reset_parameters(self):
        nn.init.constant_(self.gain, 0.7)

    def branch(self, x):
        return self.gain * self.down(self.up(self.norm(x)).tanh_())

    def forward(self, x):
        return x + self.branch(x)


class Net(nn.Module):
    def __init__(self, block=Block, layers=5, tied=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(layers))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=not tied)
        if tied:
            self.head.weight = self.embedding.weight

    def body(self, x, order):
        for index in order:
            x = self.blocks[index](x)
        return x

    def forward(self, tokens, order=None):
        x = self.body(self.embedding(tokens), range(len(self.blocks)) if order is None else order)
        return nn.functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), tokens.roll(1, 1).flatten())


def tokens(step, rank, device="cpu"):
    return torch.randint(VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(100 * step + rank)).to(device)


def one_backward(model, batch, step, rank):
    model(batch).backward()


def make_hostile(device="cpu"):
    """Fill every slot with NaN once it is given up, and on a GPU hold each stream up at random."""
    assert dist.is_initialized(), "only for a rank's own process, because it is never undone"
    if hasattr(Gatherer, "hostile"):
        return
    Gatherer.hostile, direct.SMALLEST = True, 300  # so that small layers of both kinds write their gradients directly
    post_backward, evict, reduce = Runtime.post_backward, Gatherer._evict, Reducer.reduce

    def poisoning_evict(self, unit):
        evict(self, unit)
        if unit is not None:
            self.stream.wait(self.allocations[unit].slot.idle)
            self.allocations[unit].slot.memory.fill_(255)

    def evicting_post_backward(self, state):
        shares = self.settings.zero == 3 and state.unit not in self.gatherer.kept
        if shares and state.task == torch._C._current_graph_task_id():
            self.gatherer._evict(state.unit)
            self.gatherer.allocations[state.unit].slot.holder = None
        post_backward(self, state)

    def poisoning_reduce(self, unit):
        reduce(self, unit)
        with self.stream.after(None):
            self.allocations[unit].slot.memory.fill_(255)
            self.allocations[unit].slot.idle = self.stream.record()

    Runtime.post_backward, Gatherer._evict, Reducer.reduce = evicting_post_backward, poisoning_evict, poisoning_reduce
    if device == "cuda":
        SideStream.disturb = lambda: torch.cuda._sleep(random.choice([0, 0, 100_000, 2_000_000]))


def adamw(model):
    matrices = [p for p in model.parameters() if p.ndim >= 2]
    rest = [p for p in model.parameters() if p.ndim < 2]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": rest, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=1e-2, eps=1e-3, fused=True)


def compare(build=Net, backward=one_backward, optimizer=adamw, batch=tokens, device="cpu", steps=3, **options):
    """The plain model runs every rank's batch in turn. Returns the sharded model."""
    make_hostile(device)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    plain = build().to(device)
    sharded = broadloom.shard(copy.deepcopy(plain), **options)
    optimizers = optimizer(plain), optimizer(sharded)
    for step in range(steps):
        for other in range(ranks):
            backward(plain, batch(step, other, device), step, other)
        for parameter in plain.parameters():
            if parameter.grad is not None:
                parameter.grad /= ranks
        backward(sharded, batch(step, rank, device), step, rank)
        assert_same_gradients(sharded, plain)
        norm = broadloom.clip_grad_norm_(sharded, 0.5)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.5), rtol=1e-5, atol=0)
        for each in optimizers:
            each.step()
            each.zero_grad(set_to_none=step != 1)
    assert_same_weights(sharded, plain)
    return sharded


def assert_same_gradients(sharded, plain):
    for entry in Runtime.of(sharded).entries:
        expected = plain.get_parameter(entry.name).grad
        assert (entry.parameter.grad is None) == (expected is None), entry.name
        if expected is not None:
            torch.testing.assert_close(entry.parameter.grad, entry.own_part(expected), rtol=1e-4, atol=1e-5)


def assert_same_weights(sharded, plain):
    state = broadloom.full_state_dict(sharded)
    if dist.get_rank() > 0:
        assert state == {}
        return
    assert list(state) == list(plain.state_dict())
    for name, parameter in plain.named_parameters(remove_duplicate=False):
        torch.testing.assert_close(state[name], parameter.detach().cpu(), rtol=1e-5, atol=1e-5)
