"""Ordinary and unusual loops give the plain model's gradients and weights."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import broadloom
from tests.dropin.loops import WIDTH, Block, Net, compare
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow


def accumulate(model, batch, step, rank):
    for row in batch.split(1):
        model(row).backward()


def accumulate_without_sync(model, batch, step, rank):
    with getattr(model, "no_sync", nullcontext)():
        model(batch[:1]).backward()
    model(batch[1:], order=[0, 1, 3]).backward()


def skip_layers(model, batch, step, rank):
    model(batch, order=[[0, 2, 4], [0, 1, 2, 3], [1, 2, 3, 4]][step]).backward()


def reorder_and_repeat_layers(model, batch, step, rank):
    model(batch, order=[[4, 2, 0, 0, 1, 3], [1, 1, 3, 1], [0, 1, 2, 3, 4]][step]).backward()


def two_forwards_then_two_backwards(model, batch, step, rank):
    first, second = model(batch[:1]), model(batch[1:], order=[0, 1, 2])
    for loss in (first, second) if step else (second, first):
        loss.backward()


def two_forwards_then_one_backward(model, batch, step, rank):
    (model(batch[:1]) * model(batch[1:])).backward()


def backward_twice(model, batch, step, rank):
    loss = model(batch)
    loss.backward(retain_graph=True)
    loss.backward()


def evaluate_before_backward(model, batch, step, rank):
    loss = model(batch)
    with torch.inference_mode() if step else torch.no_grad():
        model(batch, order=[0, 1])
    loss.backward()


def freeze_for_a_step(model, batch, step, rank):
    model.blocks[1].requires_grad_(step != 0)
    model.blocks[2].up.requires_grad_(step != 2)
    model(batch).backward()


def name_the_inputs(model, batch, step, rank):
    model(batch).backward(inputs=list(model.blocks[1:4].parameters() if step else model.parameters()))


def call_parts(model, batch, step, rank):
    model.forward(batch).backward()


def read_weights_outside(model, batch, step, rank):
    with broadloom.whole_weights(model) if hasattr(model, "no_sync") else nullcontext():
        loss = model(batch) + model.head.weight[3].square().sum() + model.blocks[2].up.weight[:, 1].sum()
    loss.backward()


def input_gradient_first(model, batch, step, rank):
    x = model.embedding(batch)
    loss = model.body(x, range(5)).square().mean()
    (direction,) = torch.autograd.grad(loss, x, retain_graph=True)
    (loss + (direction * x).sum()).backward()


def survive_errors(model, batch, step, rank):
    with pytest.raises(IndexError):
        model(batch, order=[0, 1, 9])
    if hasattr(model, "no_sync"):
        x = model.blocks[0](model.embedding(batch))
        x.register_hook(lambda gradient: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.body(x, [1, 2, 3]).sum().backward()
        model.zero_grad(set_to_none=step != 2)
    model(batch).backward()


def survive_ctrl_c(model, batch, step, rank):
    def interrupt(*_):
        raise KeyboardInterrupt

    with model.blocks[2].up.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(batch)
    model(batch).backward()


class CallsItself(Net):
    def forward(self, tokens, order=None):
        return super().forward(tokens, order) * (self(tokens, [0, 3]) if order is None else 1)


class RecomputedInside(Block):
    reentrant = False

    def forward(self, x):
        return x + checkpoint(self.branch, self.norm(x), use_reentrant=self.reentrant)


class ReenteredInside(RecomputedInside):
    reentrant = True


class Recomputed(Net):
    def __init__(self, span, reentrant, **options):
        super().__init__(**options)
        self.span, self.reentrant = span, reentrant

    def body(self, x, order):
        for start in range(0, len(order), self.span):
            x = checkpoint(super().body, x, order[start : start + self.span], use_reentrant=self.reentrant)
        return x


class RecomputedPastItsUse(Net):
    """The loss needs only the first block, but recomputation runs them all."""

    def body(self, x, order):
        def region(x):
            first = self.blocks[0](x)
            return first, super(RecomputedPastItsUse, self).body(first, order[1:])

        return checkpoint(region, x, use_reentrant=False)[0]


class Calling(Block):
    def forward(self, x, other):
        return checkpoint(lambda x: other(self.branch(x)), x, use_reentrant=False)


class Nested(Net):
    def __init__(self):
        super().__init__()
        self.blocks[0], self.blocks[3] = Calling(), Calling()

    def body(self, x, order):
        return self.blocks[3](self.blocks[1](self.blocks[0](x, self.blocks[2])), self.blocks[1])


class ReturnsWeights(Block):
    def forward(self, x):
        return {"stream": super().forward(x), "table": self.up.weight[:6]}


class KeepsTables(Net):
    """Each block returns a view of a weight, which is read when its slot has long been another's."""

    def body(self, x, order):
        tables = []
        for index in order:
            x, table = self.blocks[index](x).values()
            tables.append(table)
        return x * sum(tables)


class WithSpare(Block):
    """Its spare layer is never used, and only rank 1 uses its expert."""

    rank = 0

    def __init__(self):
        super().__init__()
        self.spare, self.expert = nn.Linear(WIDTH, 23), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(self.expert(x) if WithSpare.rank == 1 else x)


def as_rank(model, batch, step, rank):
    WithSpare.rank = rank
    model(batch).backward()


class ReadsWeights(Net):
    def body(self, x, order):
        x = x + self.head.weight[: x.shape[1]] + self.embedding.weight[1]
        return self.blocks[0].branch(super().body(x, order))


def partly_frozen():
    model = Net()
    for module in (model.embedding, model.blocks[0], model.blocks[2], model.blocks[3].up, model.head):
        module.requires_grad_(False)
    return model


def sharing():
    model = Net(tied=True)
    model.blocks[3].up.weight = model.blocks[0].up.weight
    model.blocks[2].norm = model.blocks[1].norm
    model.blocks[4] = model.blocks[1]
    return model


def torch_layers():
    model = Net(block=lambda: nn.TransformerEncoderLayer(WIDTH, 2, 25, dropout=0.0, batch_first=True), layers=3)
    model.blocks.extend([nn.Linear(WIDTH, 30), nn.ReLU(inplace=True), nn.Linear(30, 5), nn.ReLU(inplace=True)])
    model.blocks.append(nn.utils.parametrizations.weight_norm(nn.Linear(5, WIDTH)))
    return model


LOOPS = [
    *(accumulate, accumulate_without_sync, skip_layers, reorder_and_repeat_layers, two_forwards_then_two_backwards),
    *(two_forwards_then_one_backward, backward_twice, evaluate_before_backward, freeze_for_a_step, call_parts),
    *(read_weights_outside, input_gradient_first, survive_errors, survive_ctrl_c, name_the_inputs),
]
CASES = {loop.__name__: {"backward": loop} for loop in LOOPS} | {
    "tied": {"build": partial(Net, tied=True)},
    "shared_between_blocks": {"build": sharing},
    "frozen": {"build": partly_frozen},
    "unused_here_or_everywhere": {"build": partial(Net, WithSpare), "backward": as_rank},
    "weights_read_by_a_parent": {"build": ReadsWeights},
    "calls_itself": {"build": CallsItself},
    "torch_layers": {"build": torch_layers},
    "checkpoint_each_block": {"build": partial(Recomputed, 1, False)},
    "checkpoint_three_blocks": {"build": partial(Recomputed, 3, False, tied=True)},
    "checkpoint_inside_blocks": {"build": partial(Net, RecomputedInside)},
    "checkpoint_past_the_use": {"build": RecomputedPastItsUse},
    "one_block_calls_another": {"build": Nested},
    "weights_returned": {"build": partial(KeepsTables, ReturnsWeights)},
    "reenter_each_block": {"build": partial(Recomputed, 1, True)},
    "reenter_three_blocks": {"build": partial(Recomputed, 3, True)},
    "reenter_inside_blocks": {"build": partial(Net, ReenteredInside)},
}


def run_cases(cases, options, device="cpu"):
    for case in cases:
        try:
            compare(**CASES[case], **options, device=device)
        except Exception as error:
            error.add_note(f"in {case} with {options}")
            raise


def test_unusual_loops_on_two_ranks():
    run_ranks(run_cases, 2, list(CASES), {"zero": 3})


@pytest.mark.parametrize(
    ("share", "options"), list(enumerate([{"zero": 2}, {"zero": 1}, {"prefetch": 0}, {"keep_gathered": 2}]))
)
def test_unusual_loops_with_more_slots_and_with_fewer(share, options):
    run_ranks(run_cases, 2, list(CASES)[share % 3 :: 3], options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cases", "zero"),
    [
        (["skip_layers", "two_forwards_then_two_backwards", "survive_errors", "read_weights_outside"], 3),
        (["unused_here_or_everywhere", "frozen", "checkpoint_three_blocks", "reenter_inside_blocks"], 3),
        (["accumulate_without_sync", "reenter_each_block", "tied"], 1),
    ],
)
def test_unusual_loops_on_nccl_with_streams_held_up(cases, zero):
    run_ranks(run_cases, 2, cases, {"zero": zero}, "cuda", device="cuda")


def layouts(shard_ranks):
    for zero in (1, 2, 3):
        compare(backward=accumulate_without_sync, zero=zero, shard_ranks=shard_ranks)
    compare(prefetch=3, blocks=[Block], shard_ranks=shard_ranks)
    compare(blocks=[], shard_ranks=shard_ranks)


@pytest.mark.parametrize(("ranks", "shard_ranks"), [(1, None), (3, None), (4, None), (4, 2), (2, 1)])
def test_layouts(ranks, shard_ranks):
    run_ranks(layouts, ranks, shard_ranks)


def every_optimizer():
    from broadloom.dropin.optimizers import ELEMENTWISE

    for kind in ELEMENTWISE:
        options = {"eps": 1e-3} if "eps" in kind([torch.ones(1)]).defaults else {}
        compare(partial(Net, layers=2), optimizer=lambda m: kind(m.parameters(), foreach=True, **options))  # noqa: B023


def test_every_elementwise_optimizer():
    run_ranks(every_optimizer, 2)


class ByHand:
    """Updates through `.data`, which neither a version counter nor an optimizer's hook can see."""

    def __init__(self, model):
        self.parameters = list(model.parameters())

    def step(self):
        for parameter in self.parameters:
            parameter.data.sub_(parameter.grad.data)

    def zero_grad(self, set_to_none):
        for parameter in self.parameters:
            parameter.grad.data.zero_()


def penalise_parameters(model, batch, step, rank):
    (model(batch) + 0.01 * sum(parameter.square().sum() for parameter in model.parameters())).backward()


def on_the_shards_themselves():
    for zero in (1, 2, 3):
        compare(optimizer=ByHand, zero=zero)
        compare(backward=penalise_parameters, zero=zero)


def test_updates_by_hand_and_penalties_on_parameters():
    run_ranks(on_the_shards_themselves, 2)


def convolutional():
    def stage(channels):
        return nn.Sequential(nn.Conv2d(channels, 5, 3, padding=1, bias=False), nn.BatchNorm2d(5), nn.ReLU(inplace=True))

    return nn.Sequential(stage(3), stage(5), stage(5), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 4))


def images(step, rank, device):
    return torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(100 * step + rank)).to(device)


def classify(model, batch, step, rank):
    nn.functional.cross_entropy(model(batch).float(), torch.arange(4, device=batch.device)).backward()


def train_convolutional():
    compare(convolutional, classify, batch=images)
    model = broadloom.shard(convolutional(), dtype=torch.bfloat16)
    classify(model, images(0, dist.get_rank(), "cpu"), 0, 0)
    assert {buffer.dtype for buffer in model.buffers()} == {torch.float32, torch.int64}
    assert 0 < broadloom.clip_grad_norm_(model, 1.0) < torch.inf


def test_convolutional_net():
    run_ranks(train_convolutional, 2)
