"""In bf16 the sharded model is as close to fp32 as a plain bf16 model is, and it copies and allocates nothing more."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import broadloom
from broadloom.comm.group import Group
from broadloom.comm.link import emulated_link
from broadloom.comm.link_timing import Traffic
from broadloom.dropin import direct
from broadloom.dropin.runtime import Runtime
from tests.dropin.loops import Net, adamw, make_hostile, tokens
from tests.dropin.test_loops import Recomputed
from tests.ranks import run_ranks


def mean_gradients(model, step, device):
    model.zero_grad()
    for rank in range(dist.get_world_size()):
        (model(tokens(step, rank, device)) / dist.get_world_size()).backward()
    return {name: parameter.grad.float() for name, parameter in model.named_parameters()}


def errors_against_fp32(device, **options):
    """For each step, the squared errors of this rank's gradients, and of a plain bf16 model's, at the same weights."""
    make_hostile(device)
    torch.manual_seed(0)
    exact = Net(layers=3).to(device)
    sharded = broadloom.shard(copy.deepcopy(exact), dtype=torch.bfloat16, **options)
    optimizer, errors = adamw(sharded), []
    optimizer.param_groups[0]["lr"] = 0.1  # a stale shadow would then be far off
    for step in range(2):
        state = [broadloom.full_state_dict(sharded)]
        dist.broadcast_object_list(state)
        exact.load_state_dict(state[0])
        expected, plain = (mean_gradients(model, step, device) for model in (exact, copy.deepcopy(exact).bfloat16()))
        sharded(tokens(step, dist.get_rank(), device)).backward()
        ours = theirs = 0
        for entry in Runtime.of(sharded).entries:
            assert entry.parameter.dtype == entry.parameter.grad.dtype == torch.float32
            ours += (entry.parameter.grad - entry.own_part(expected[entry.name])).square().sum().item()
            theirs += entry.own_part(plain[entry.name] - expected[entry.name]).square().sum().item()
        errors.append((ours, theirs))
        optimizer.step()
        optimizer.zero_grad()
    return errors


def errors_in_layouts(device):
    layouts = [{"zero": 1}, {"zero": 2}, {}, {"reduce_dtype": torch.bfloat16}, {"shard_ranks": 2, "prefetch": 2}]
    return torch.tensor([errors_against_fp32(device, **options) for options in layouts]).tolist()


@pytest.mark.parametrize(
    ("device", "ranks"), [("cpu", 2), *(pytest.param("cuda", ranks, marks=pytest.mark.gpu) for ranks in (2, 4))]
)
@pytest.mark.slow
def test_bf16_is_within_twice_a_plain_models_error(device, ranks):
    ours, theirs = torch.tensor(run_ranks(errors_in_layouts, ranks, device, device=device)).sum(0).sqrt().unbind(-1)
    assert (ours < 2 * theirs).all()


class Copies(TorchDispatchMode):
    """Lists the storage that each copy writes to."""

    def __init__(self):
        super().__init__()
        self.targets = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if "copy" in op.__name__ or op.__name__.startswith(("cat", "clone")):
            written = args[0] if result is None else result
            self.targets += [
                t.untyped_storage().data_ptr() for t in (written if isinstance(written, list) else [written])
            ]
        return result


@pytest.fixture
def collectives(monkeypatch):
    """Records a step's gathers and reduces in place of running them."""
    log = []
    monkeypatch.setattr(Group, "all_gather", lambda group, whole, part: log.append(("gather", whole, part)))
    monkeypatch.setattr(Group, "reduce_scatter", lambda group, part, whole: log.append(("reduce", whole, part)))
    with emulated_link(ranks=2):
        yield log


def storages(tensors):
    return [tensor.untyped_storage().data_ptr() for tensor in tensors]


def test_the_only_copies_are_the_shadows_cast_and_small_gradients(collectives, monkeypatch):
    monkeypatch.setattr(direct, "SMALLEST", 0)
    model = broadloom.shard(
        nn.Sequential(*(nn.Linear(32, 32) for _ in range(5))), dtype=torch.bfloat16, reduce_dtype=torch.bfloat16
    )
    runtime, x = Runtime.of(model), torch.randn(4, 32).bfloat16()
    with Copies() as copies:
        model(x).backward(x)
    shadows = storages(flat.shadow for flat in runtime.flats)
    biases = storages(runtime.reducer.allocations[unit].slot.memory for unit in runtime.units[:0:-1])
    assert copies.targets[:10] == shadows + biases
    assert len(copies.targets) == 12  # the last two carry the flags of the parameters that were used

    weight_slots = storages(runtime.gatherer.allocations[unit].slot.memory for unit in runtime.units[1:])
    assert len(set(weight_slots)) == len(set(biases)) == 2
    for kind, whole, _ in collectives:
        assert storages([whole])[0] in (weight_slots if kind == "gather" else biases)


@pytest.mark.parametrize("build", [Net, lambda: Recomputed(1, False), lambda: Recomputed(1, True)])
def test_gathers_go_ahead_of_reduces_and_recomputation_adds_none(collectives, build):
    model = broadloom.shard(build())
    units = {unit.flats[0].shadow.data_ptr(): number for number, unit in enumerate(Runtime.of(model).units)}
    model(tokens(0, 0)).backward()
    order = " ".join(f"G{units[part.data_ptr()]}" if kind == "gather" else "R" for kind, _, part in collectives)
    # Unit 0 is the embedding, 1 to 5 are blocks, and 6 is the last norm with the head.
    assert order == "G0 G1 G2 G3 G4 G5 G6 R G3 R G2 R G1 R R R R"


@pytest.mark.parametrize(("zero", "gathers", "reduces"), [(1, 7, 7), (2, 7, 14), (3, 20, 14)])
def test_lower_stages_accumulate_with_less_traffic(collectives, zero, gathers, reduces):
    model = broadloom.shard(Net(), zero)
    with model.no_sync():
        model(tokens(0, 0)).backward()
    model(tokens(1, 0)).backward()
    assert sorted(kind for kind, _, _ in collectives) == ["gather"] * gathers + ["reduce"] * reduces


@pytest.mark.parametrize(("kept", "again"), [(0, 7), (1, 6), (4, 3), (100, 0)])
def test_each_kept_block_saves_its_second_gather(kept, again):
    with emulated_link(ranks=4) as link:
        model = broadloom.shard(Net(layers=9), keep_gathered=kept)
        units = Runtime.of(model).units
        with torch.no_grad():
            model(tokens(0, 0))
        link.traffic = Traffic()
        model(tokens(0, 0)).backward()
    elements = 2 * sum(unit.flats[0].size for unit in units) + again * units[1].flats[0].size
    flags = 2 * (len(list(model.parameters())) + 2)
    assert link.traffic.bytes == 4 * (elements + flags) * 3 / 4


@pytest.mark.parametrize(("tied", "slots"), [(False, 2), (True, 3)])
def test_the_embedding_and_the_head_borrow_a_blocks_gradient_slot(collectives, monkeypatch, tied, slots):
    monkeypatch.setattr(direct, "SMALLEST", 0)
    model = broadloom.shard(Net(tied=tied), prefetch=2)
    model(tokens(0, 0)).backward()
    reduced = storages(whole for kind, whole, _ in collectives if kind == "reduce")
    assert (len(reduced), len(set(reduced))) == (7 - tied, slots)
    assert all(first != second for first, second in pairwise(reduced[:-1]))
