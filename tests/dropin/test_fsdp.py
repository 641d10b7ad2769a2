"""Scripts written for torch's `fully_shard` give the same results with Broadloom's in its place."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import distribute_tensor
from torch.nn.utils import clip_grad_norm_

import broadloom
from broadloom import BroadloomError
from broadloom.dropin.runtime import Runtime
from tests.dropin.loops import WIDTH, Net, tokens
from tests.ranks import run_ranks


def build(tied=False):
    torch.manual_seed(0)
    return Net(
        lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 23), nn.Tanh(), nn.Linear(23, WIDTH)), 3, tied
    )


def wrap(fully_shard, model, **options):
    for layer in model.blocks:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)


def train(model, optimizer, steps=range(2)):
    norms = []
    for step in steps:
        for last, row in enumerate(tokens(step, dist.get_rank()).split(1)):
            model.set_requires_gradient_sync(bool(last))
            model.set_is_last_backward(bool(last))
            model(row).backward()
        norms.append(clip_grad_norm_(model.parameters(), 0.5).full_tensor())
        optimizer.step()
        optimizer.zero_grad()
    return norms, {name: weight.full_tensor() for name, weight in model.state_dict().items()}


def usual(fully_shard, folder, tied=False, **options):
    model = wrap(fully_shard, build(tied), **options)
    assert isinstance(model, FSDPModule) and isinstance(model, Net)
    return train(model, adamw(model))


def tied_and_kept_whole(fully_shard, folder):
    return usual(fully_shard, folder, tied=True, reshard_after_forward=False)


def partly_kept(fully_shard, folder):
    model = build()
    for number, layer in enumerate(model.blocks):
        fully_shard(layer, reshard_after_forward=number == 1)
    trained = train(fully_shard(model), adamw(model))
    if fully_shard is broadloom.fully_shard:
        assert [unit.block for unit in Runtime.of(model).gatherer.kept] == [model.blocks[0]]
    return trained


def replicated(fully_shard, folder):
    mesh = init_device_mesh(DEVICES[dist.get_backend()], (2, 1), mesh_dim_names=("replicate", "shard"))
    return usual(fully_shard, folder, mesh=mesh)


def tuned(fully_shard, folder):
    model = build()
    for module in (model.embedding, *model.blocks, [model.norm, model.head], model):
        fully_shard(module)
    model.blocks[0].set_modules_to_forward_prefetch(list(model.blocks[1:]))
    with torch.no_grad():
        model(tokens(0, 0))
    model.unshard()
    model(tokens(0, 0)).backward()
    gradients = [parameter.grad.full_tensor() for parameter in model.parameters()]
    trained = train(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    model.blocks[1].unshard()
    whole = [parameter.detach().clone() for parameter in model.blocks[1].parameters()]
    model.blocks[1].reshard()
    return gradients, trained, whole, [parameter.full_tensor() for parameter in model.parameters()]


def from_meta(fully_shard, folder):
    weights, results = build().state_dict(), []
    for way in ("assign", "broadcast"):
        with torch.device("meta"):
            model = build()
        wrap(fully_shard, model)
        if way == "assign":
            like = model.state_dict()
            state = {key: distribute_tensor(weights[key], to.device_mesh, to.placements) for key, to in like.items()}
            model.load_state_dict(state, assign=True)
        else:
            model.to_empty(device=DEVICES[dist.get_backend()])
            options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
            set_model_state_dict(model, {} if dist.get_rank() else dict(weights), options=options)
        results.append(train(model, adamw(model), range(1)))
    return results, get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def resumed(fully_shard, folder):
    """Each resumes from its own checkpoint. torch's goes first, so that Broadloom's also resumes from that."""
    model = wrap(fully_shard, build())
    train(model, optimizer := adamw(model))
    own = folder / fully_shard.__module__
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=own)
    results = [train(model, optimizer, [2])]
    for checkpoint in (own, folder / fsdp.fully_shard.__module__):
        model = wrap(fully_shard, build())
        state = dict(zip("mo", get_state_dict(model, optimizer := adamw(model)), strict=True))
        dcp.load(state, checkpoint_id=checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        results.append(train(model, optimizer, [2]))
    return results


def in_bf16(fully_shard, folder):
    """One backward pass, since FSDP2 and autograd add up several in different precisions."""
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float64)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    for module in (*model, model):
        fully_shard(module, mp_policy=policy)
    output = model(torch.randn(4, 8) + dist.get_rank())
    output.square().sum().backward()
    return output, [parameter.grad.full_tensor() for parameter in model.parameters()]


DEVICES = {"gloo": "cpu", "nccl": "cuda"}
SCRIPTS = (usual, tied_and_kept_whole, partly_kept, replicated, tuned, from_meta, resumed, in_bf16)


def clip_by_hand(model):
    model(tokens(0, dist.get_rank())).backward()
    norm = torch.stack([parameter.grad.norm() for parameter in model.parameters()]).norm()
    for parameter in model.parameters():
        parameter.grad.div_(norm)
    adamw(model).step()


def change_a_state_dict(model):
    model.state_dict()["head.bias"].zero_()
    model(tokens(0, 0))


def two_precisions(model):
    broadloom.fully_shard(nn.Sequential(model, nn.Linear(2, 2)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))(None)


MISUSES = {
    "different factors": clip_by_hand,
    "head.bias was changed in a state dict": change_a_state_dict,
    "differ in param_dtype": two_precisions,
    "FSDP2's set_gradient_divide_factor": lambda model: model.set_gradient_divide_factor(1.0),
    "of offload_policy": lambda model: broadloom.fully_shard(build(), offload_policy=CPUOffloadPolicy()),
    "of ignored_params": lambda model: broadloom.fully_shard(build(), ignored_params={model.head.bias}),
    "shards this model already": broadloom.shard,
    "once on each layer": broadloom.fully_shard,
}


def compare_all(folder):
    for script in SCRIPTS:
        expected, found = (script(each, folder) for each in (fsdp.fully_shard, broadloom.fully_shard))
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6, msg=f"{script.__name__}: {{}}".format)
    for message, misuse in MISUSES.items():
        with pytest.raises(BroadloomError, match=message):
            misuse(wrap(broadloom.fully_shard, build()))

    model = wrap(broadloom.fully_shard, build())
    with torch.inference_mode():
        model(tokens(0, 0))
    torch.compile(wrap(broadloom.fully_shard, build()), backend="eager")(tokens(0, 0)).backward()
    model(tokens(0, dist.get_rank())).backward()
    for parameter in model.parameters():
        parameter.grad.div_(3)
    (optimizer := adamw(model)).step()
    broadloom.save_sharded(folder / "sharded", model, optimizer)
    other = wrap(broadloom.fully_shard, build())
    broadloom.load_sharded(folder / "sharded", other, other_optimizer := adamw(other))
    optimizer.zero_grad()
    torch.testing.assert_close(train(other, other_optimizer), train(model, optimizer), rtol=0, atol=0)
    assert [unit.block for unit in Runtime.of(model).units] == [None, *model.blocks, None]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scripts_give_torchs_results_or_are_refused(device, tmp_path):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("torch's default mesh is on the GPU wherever there is one")
    run_ranks(compare_all, 2, tmp_path, device=device)
