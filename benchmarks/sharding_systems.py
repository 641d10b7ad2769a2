"""The ways to shard a Llama that `benchmarks.sharding` compares. Each builds a training step on the default group.

All keep fp32 master weights and moments, compute in bf16, clip, and use a fused AdamW. All but the engine run
transformers' Llama, with the embedding and the head as units of their own, and cuDNN's attention where it applies.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import broadloom
from broadloom.plan.layout.placement import spread
from broadloom.training.rehearsal import rehearsal_trainer

Step = Callable[[], Tensor]
"""Takes one step, and returns the gradient's norm."""

LR = 1e-5
ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Job:
    architecture: dict[str, Any]
    ranks: int
    tokens: int  # in this rank's one row
    recomputed: int = 0  # the first layers
    kept: int = 0  # layers that stay gathered for the backward pass
    reduce: str = "bf16"
    compiled: bool = False

    @property
    def reduce_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.reduce == "bf16" else torch.float32

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def engine(job: Job) -> Step:
    layers = {"recompute_layers": job.recomputed, "keep_gathered": job.kept}
    settings = {
        "output": "unused",
        "model": {"architecture": job.architecture},
        "data": {"train": "unused", "sequence_length": job.tokens},
        "training": {"steps": 1, "batch_size": job.ranks, "precision": "bf16", **layers},
        "parallel": {"zero": 3, "reduce_precision": job.reduce},
    }
    trainer, task = rehearsal_trainer(broadloom.load_config(settings), steps=1000)
    numbers = itertools.count(1)
    return lambda: trainer.step(task, next(numbers), LR).values["grad_norm"]


def shard(job: Job, prefetch: int) -> Step:
    options = {"reduce_dtype": job.reduce_dtype, "device": job.device, "init": _initialise, "prefetch": prefetch}
    model = _llama(job)
    broadloom.shard(model, zero=3, dtype=torch.bfloat16, keep_gathered=_kept(job, model), **options)
    return _step(job, model, partial(broadloom.clip_grad_norm_, model))


def fsdp1(job: Job, forward_prefetch: bool, limit_all_gathers: bool) -> Step:
    from torch.distributed.fsdp import BackwardPrefetch, FullyShardedDataParallel, MixedPrecision
    from torch.distributed.fsdp.wrap import CustomPolicy

    llama = _llama(job)
    units = {llama.model.embed_tokens, *llama.model.layers, llama.lm_head}
    model = FullyShardedDataParallel(
        llama,
        auto_wrap_policy=CustomPolicy(lambda module: module in units),
        mixed_precision=MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=job.reduce_dtype),
        param_init_fn=partial(_materialise, device=job.device),
        device_id=job.device,
        backward_prefetch=BackwardPrefetch.BACKWARD_PRE,
        forward_prefetch=forward_prefetch,
        limit_all_gathers=limit_all_gathers,
        use_orig_params=job.compiled,  # compiling needs it, and it costs host time
    )
    return _step(job, model, model.clip_grad_norm_)


def fsdp2(job: Job, prefetch: int, ours: bool = False) -> Step:
    """With `prefetch` 0, FSDP2's own implicit prefetching is left to work. `ours` changes the import."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if ours:
        from broadloom import fully_shard

    model = _llama(job)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=job.reduce_dtype)
    wrap = partial(fully_shard, mesh=init_device_mesh(job.device.type, (job.ranks,)), mp_policy=policy)
    units = [model.model.embed_tokens, *model.model.layers, model.lm_head]
    kept = {*_kept(job, model), units[-2]}
    for unit in units[:-1]:
        wrap(unit, reshard_after_forward=unit not in kept)
    wrap([model.model.norm, model.lm_head], reshard_after_forward=False)  # the backward pass needs the last ones first
    wrap(model)
    for module in model.modules():
        _materialise(module, job.device)
    for place, unit in enumerate(units if prefetch else []):
        unit.set_modules_to_forward_prefetch(units[place + 1 : place + 1 + prefetch])
        unit.set_modules_to_backward_prefetch(units[:place][::-1][:prefetch])
    return _step(job, model, partial(nn.utils.clip_grad_norm_, list(model.parameters())))


# Each system's settings. Without a search, only the first is timed.
SETTINGS: dict[str, dict[str, Callable[[Job], Step]]] = {
    "engine": {"default": engine},
    "shard": {f"prefetch={depth}": partial(shard, prefetch=depth) for depth in (2, 1)},
    "fully_shard": {f"prefetch={depth}": partial(fsdp2, prefetch=depth, ours=True) for depth in (1, 2)},
    "fsdp1": {
        f"forward_prefetch={ahead},limit={limit}": partial(fsdp1, forward_prefetch=ahead, limit_all_gathers=limit)
        for ahead, limit in [(True, True), (False, True), (True, False)]
    },
    "fsdp2": {f"prefetch={depth}": partial(fsdp2, prefetch=depth) for depth in (1, 2, 0)},
}


def _llama(job: Job) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**job.architecture, use_cache=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.float32)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(job.device)
    for number, layer in enumerate(model.model.layers):
        forward = _recomputed(layer.forward) if number < job.recomputed else layer.forward
        layer.forward = torch.compile(forward, dynamic=False) if job.compiled else forward
    return model.train()


def _recomputed(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Inside what is compiled, so that the compiler leaves out the product that nothing reads."""
    return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _kept(job: Job, model: Any) -> list[nn.Module]:
    """Recomputed layers hide their gathers best, and the last two are still there when the backward pass begins."""
    return spread(list(model.model.layers)[job.recomputed : -2], job.kept)


@torch.no_grad()
def _initialise(module: nn.Module) -> None:
    """Norms too are random: a stand-in gather of a flat buffer makes them so, and all systems should see the same."""
    for parameter in module.parameters(recurse=False):
        (parameter.to_local() if hasattr(parameter, "to_local") else parameter).normal_(std=0.02)


def _materialise(module: nn.Module, device: torch.device) -> None:
    if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
        _initialise(module.to_empty(device=device, recurse=False))


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def compile_loss(job: Job) -> None:
    logits = torch.zeros(1, job.tokens, job.architecture["vocab_size"], dtype=torch.bfloat16, device=job.device)
    labels = torch.zeros(2, 1, job.tokens, dtype=torch.int64, device=job.device)[1]
    with sdpa_kernel(ATTENTION, set_priority=True):
        torch.compile(_loss, dynamic=False)(logits.requires_grad_().clone(), labels).backward()


def _step(job: Job, model: nn.Module, clip: Callable[[float], Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    loss = torch.compile(_loss, dynamic=False) if job.compiled else _loss

    def step() -> Tensor:
        tokens, labels = torch.randint(job.architecture["vocab_size"], (2, 1, job.tokens), device=job.device)
        with sdpa_kernel(ATTENTION, set_priority=True):
            loss(model(tokens).logits, labels).backward()
        norm = clip(1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return step
