"""Pipeline schedules on CPU ranks of one thread each, beside torch.distributed.pipelining and the simulator.

torch's schedules run transformers' Llama of the same shape, cut at the same layers, with fused AdamW and clipping.
A step includes the optimizer. The cases take turns, step by step, so that they share the machine's moods.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining

from benchmarks.workloads import SHAPES
from broadloom.config import Config, load_config
from broadloom.plan.estimate.costs import Computation, Costs, OwnerCosts, UnitCosts
from broadloom.plan.estimate.simulator import simulate
from broadloom.plan.schedule.actions import COMPUTATIONS, Action, Kind
from broadloom.training.rehearsal import rehearsal_trainer

RANKS, LOOPS = 2, 4
# The head costs about as much as a block, so that 8 stages and 2 stages both come out even.
SHAPE = SHAPES["tiny"] | {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 7,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "vocab_size": 4608,
}
OURS = {
    "breadth-first": ("breadth_first", LOOPS, True),
    "breadth-first, not deferred": ("breadth_first", LOOPS, False),
    "1F1B": ("1f1b", 1, True),
    "1F1B, not deferred": ("1f1b", 1, False),
    "depth-first, not deferred": ("depth_first", LOOPS, False),
}
# Each with the case of ours that has the same stages and order.
THEIRS = {
    "torch 1F1B": (pipelining.Schedule1F1B, "1F1B, not deferred"),
    "torch interleaved 1F1B": (pipelining.ScheduleInterleaved1F1B, "depth-first, not deferred"),
    "torch looped breadth-first": (pipelining.ScheduleLoopedBFS, "breadth-first, not deferred"),
}


def config_of(name: str, micro_batches: int, tokens: int) -> Config:
    schedule, loops, defers = OURS[name]
    return load_config(
        {
            "output": "unused",
            "model": {"architecture": SHAPE},
            "data": {"train": "unused", "sequence_length": tokens},
            "training": {"steps": 1, "batch_size": micro_batches, "micro_batch_size": 1, "device": "cpu"},
            "parallel": {
                "pipeline": RANKS,
                "stages_per_rank": loops,
                "schedule": schedule,
                "defer_weight_gradients": defers,
            },
        }
    )


class Stage(nn.Module):
    """Some units of transformers' Llama."""

    def __init__(self, units: range, tokens: int) -> None:
        from transformers import LlamaConfig
        from transformers.models.llama import modeling_llama as llama

        super().__init__()
        config = LlamaConfig(**SHAPE, attn_implementation="sdpa")
        width, last = config.hidden_size, config.num_hidden_layers + 1
        head = llama.LlamaRMSNorm(width), nn.Linear(width, config.vocab_size, bias=False)
        self.embedding = nn.Embedding(config.vocab_size, width) if 0 in units else nn.Identity()
        self.layers = nn.ModuleList(llama.LlamaDecoderLayer(config, unit - 1) for unit in units if 0 < unit < last)
        self.head = nn.Sequential(*head) if last in units else nn.Identity()
        self.angles = llama.LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(tokens)[None])

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x, position_embeddings=self.angles)
        return self.head(x)


def torch_step(kind: Any, cuts: tuple[range, ...], micro_batches: int, tokens: int) -> Callable[[], None]:
    rank, cpu = dist.get_rank(), torch.device("cpu")
    modules = {number: Stage(cuts[number], tokens) for number in range(rank, len(cuts), RANKS)}
    stages = [pipelining.PipelineStage(module, number, len(cuts), cpu) for number, module in modules.items()]

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    schedule = kind(stages[0] if kind is pipelining.Schedule1F1B else stages, micro_batches, loss_fn=loss)
    parameters = [parameter for module in modules.values() for parameter in module.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    ids = torch.randint(SHAPE["vocab_size"], (micro_batches, tokens))

    def step() -> None:
        schedule.step(ids) if rank == 0 else schedule.step(target=ids, return_outputs=False)
        squared = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters]).square()
        dist.all_reduce(squared)
        torch.nn.utils.clip_grads_with_norm_(parameters, 1.0, squared.sqrt())
        optimizer.step()
        optimizer.zero_grad()

    return step


class Ours:
    """Also times each computation and the optimizer, for the simulator."""

    def __init__(self, config: Config) -> None:
        self.trainer, self._task = rehearsal_trainer(config, steps=1)
        self.times: defaultdict[Any, list[float]] = defaultdict(list)
        runner, optimizer, gradients = self.trainer.engine._runner, self.trainer.optimizer, self.trainer.gradients
        act, update, norm = runner._act, optimizer.step, gradients.squared_norm

        def timed_act(action: Action, *arguments: Any) -> None:
            # A tensor that hasn't come yet is the bubble, which the simulator has to predict for itself.
            for waiting, unit in ((runner._inputs, action.unit), (runner._input_gradients, action.unit + 1)):
                key, wanted = (unit, action.micro_batch), Kind.FORWARD if waiting is runner._inputs else Kind.BACKWARD
                if action.kind is wanted and hasattr(waiting.get(key), "wait"):
                    waiting[key] = type(waiting[key])(waiting[key].wait(), None)
            self._timed((action.kind, action.unit) if action.kind in COMPUTATIONS else None, act, action, *arguments)

        runner._act = timed_act
        optimizer.step = lambda *arguments: self._timed("update", update, *arguments)
        gradients.squared_norm = lambda: self._timed("norm", norm)

    def __call__(self) -> None:
        self.trainer.step(self._task, 1, 1e-4)

    def _timed(self, key: Any, work: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = work(*arguments)
        self.times[key].append(time.perf_counter() - start)
        return result


def shared_costs(source: Ours, micro_batches: int) -> Costs:
    """From the times of a case that defers, so that one table predicts every schedule. Every rank calls this."""
    of_ranks: list[Any] = [None] * RANKS
    dist.all_gather_object(of_ranks, {key: statistics.median(times) for key, times in source.times.items()})
    times, units = of_ranks[0] | of_ranks[1], source.trainer.job.units
    table = tuple(UnitCosts(*(Computation(times.get((kind, u.index), 0.0)) for kind in COMPUTATIONS)) for u in units)
    # Stage 0 never defers, so its blocks' backwards are split as the last block's are.
    table = tuple(
        table[-2] if unit.kind == "block" and not table[unit.index].weight_gradient.device else table[unit.index]
        for unit in units
    )
    updates = tuple(Computation(own["update"] + own["norm"]) for own in of_ranks)
    return Costs((table,) * micro_batches, (OwnerCosts(),) * len(units), updates)


def compare(micro_batches: int, tokens: int, steps: int) -> dict[str, dict[str, float]]:
    ours = {name: Ours(config_of(name, micro_batches, tokens)) for name in OURS}
    cases: dict[str, Callable[[], None]] = dict(ours)
    for name, (kind, like) in THEIRS.items():
        cases[name] = torch_step(kind, ours[like].trainer.engine.placement.stages, micro_batches, tokens)
    seconds = defaultdict(list)
    for _ in range(1 + steps):
        for name, step in cases.items():
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    costs, results = shared_costs(ours["breadth-first"], micro_batches), {}
    for name, (_, *times) in seconds.items():
        engine = ours[THEIRS[name][1] if name in THEIRS else name].trainer.engine
        simulated = simulate(engine.schedule(micro_batches, training=True), engine.units, costs).seconds
        results[name] = {"median": statistics.median(times), "least": min(times), "simulated": simulated}
    return results


def run_rank(rank: int, folder: str, given: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    results = {}
    for count in given.micro_batches:
        results[count] = compare(count, given.tokens, given.steps)
        if rank == 0:
            print(f"\n| {count} micro-batches | Median, ms | Least | Simulated |\n|---|--:|--:|--:|")
            for name, figures in results[count].items():
                print(f"| {name} | {' | '.join(f'{value * 1e3:.0f}' for value in figures.values())} |", flush=True)
    if rank == 0 and given.output:
        given.output.write_text(json.dumps(results, indent=1))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro-batches", nargs="+", type=int, default=[2, 4], help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=384, help="in a micro-batch; default: %(default)s")
    parser.add_argument("--steps", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--output", type=Path, help="write the figures to this JSON file")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (folder, parser.parse_args()), nprocs=RANKS)


if __name__ == "__main__":
    main()
