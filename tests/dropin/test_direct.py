"""Gradients that go straight into their slot are the plain model's, compiled or not, and none of them is copied."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, flop_registry

import broadloom
from broadloom.dropin import direct
from broadloom.ops.weight import Weight
from tests.dropin.loops import VOCABULARY, WIDTH, Block, Net, assert_same_gradients, tokens
from tests.dropin.test_loops import accumulate, input_gradient_first


class Tricky(Block):
    """It calls one layer twice alike, gives another a weight that isn't its own, and recomputes a third."""

    def __init__(self):
        super().__init__()
        self.twice, self.scaled = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        own = self.scaled._parameters["weight"]
        self.scaled._parameters["weight"] = 2 * own
        x = self.scaled(self.twice(x) + self.twice(x))
        self.scaled._parameters["weight"] = own
        return x + checkpoint(self.branch, x, use_reentrant=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
@torch._functorch.config.patch(donated_buffer=False)  # it forbids a second backward pass
def test_compiled_blocks_and_embeddings_write_their_gradients_in_place(device, backend, monkeypatch):
    monkeypatch.setattr(direct, "SMALLEST", 0)
    torch.manual_seed(0)
    plain, batch = Net(Tricky), tokens(0, 0, device)
    plain.embedding = nn.Embedding(VOCABULARY, WIDTH, padding_idx=int(batch[0, 0]))
    sharded = broadloom.shard(copy.deepcopy(plain.to(device)))
    for block in sharded.blocks:
        block.compile(backend=backend, dynamic=False)
    copied, add_gradient = set(), Weight.add_gradient
    monkeypatch.setattr(Weight, "add_gradient", lambda *given: copied.add(given[1].shape) or add_gradient(*given))
    for loop in (accumulate, input_gradient_first):
        for model in (plain, sharded):
            loop(model, batch if loop is accumulate else batch[:1], 0, 0)
        assert_same_gradients(sharded, plain)
    assert {shape for shape in copied if len(shape) == 2} == {(WIDTH, WIDTH)}


class EndsInAProduct(Block):
    def forward(self, x):
        return x + checkpoint(lambda x: self.down(self.up(self.gain * self.norm(x)).tanh()), x, use_reentrant=False)


def test_a_recomputation_takes_no_more_products_than_the_plain_models(monkeypatch):
    monkeypatch.setattr(direct, "SMALLEST", 0)
    plain, counts = Net(EndsInAProduct), []
    sharded = broadloom.shard(copy.deepcopy(plain))
    in_place = {torch.ops.aten.addmm_: flop_registry[torch.ops.aten.addmm].__wrapped__}
    for model in (plain, sharded):
        loss = model(tokens(0, 0, "cpu"))
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            loss.backward()
        counts.append(counter.get_total_flops())
    assert counts[1] == counts[0] > 0
    assert_same_gradients(sharded, plain)


@pytest.mark.gpu
def test_checkpointing_in_a_compiled_block_keeps_no_more_than_in_the_plain_model(monkeypatch):
    monkeypatch.setattr(direct, "SMALLEST", 0)
    plain, batch, kept = Net(EndsInAProduct).cuda(), tokens(0, 0, "cuda"), []
    sharded = broadloom.shard(copy.deepcopy(plain))

    def note(tensor):
        kept[-1] += tensor.numel()
        return tensor

    for model in (plain, sharded):
        torch.compiler.reset()
        for block in model.blocks:
            block.compile(dynamic=False)
        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model(batch)
        loss.backward()
    assert 0 < kept[1] <= kept[0]
    assert_same_gradients(sharded, plain)


class Table(nn.Module):
    """Its embedding's gradient is one number spread over some rows, and maybe a second such part and a dense one."""

    def __init__(self, dense):
        super().__init__()
        self.embedding, self.dense = nn.Embedding(VOCABULARY, WIDTH), dense

    def forward(self, batch):
        loss = self.embedding.weight[:5].sum() + self.embedding(batch[:1]).sum() if self.dense else 0
        return loss + self.embedding(batch).sum()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dense", [False, True])
def test_an_embeddings_rows_add_up_in_bf16(device, dense, monkeypatch):
    monkeypatch.setattr(direct, "SMALLEST", 0)
    plain, batch = Table(dense).to(device), tokens(0, 0, device)
    sharded = broadloom.shard(copy.deepcopy(plain), dtype=torch.bfloat16)
    for model in (plain, sharded):
        model(batch).backward()
    assert torch.equal(sharded.embedding.weight.grad.flatten(), plain.embedding.weight.grad.flatten())
