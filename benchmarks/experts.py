"""One layer of experts, forward and backward with its sort and without its router; and what experts do for the loss.

even, skewed, mixtral   our layer at Qwen3-30B-A3B's shape, the same with uneven loads, and at Mixtral's shape
even-fp8, mixtral-fp8   our layer in FP8
transformers            adds its compiled layer for each of those
quality                 a small mixture from scratch on real text, and a dense model with the same active parameters

Whole steps are `benchmarks.train --workloads expert-slice`, and many ranks are in `benchmarks.predictions`.
"""

import json
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

import broadloom
from benchmarks import corpus
from benchmarks.cases import Case, Figures, argument_parser, print_ratios, run_cases
from broadloom import ops
from broadloom.doctor.kernels import narrow_weights
from broadloom.training.rehearsal import median_seconds

TOKENS, REPEATS = 16_384, 10


class Layer(NamedTuple):
    hidden: int = 2048
    width: int = 768
    experts: int = 128
    top_k: int = 8
    skew: float = 0.0  # an expert's chance falls with its rank to this power
    fp8: bool = False


LAYERS = {"even": Layer(), "skewed": Layer(skew=1.0), "mixtral": Layer(4096, 14_336, 8, 2)}
LAYERS |= {f"{name}-fp8": LAYERS[name]._replace(fp8=True) for name in ("even", "mixtral")}


@cache
def layer_pass(layer: Layer, ours: bool) -> Callable[[], object]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        x, gradient = torch.randn(2, TOKENS, layer.hidden, dtype=torch.bfloat16).unbind()
        chances = torch.arange(1.0, layer.experts + 1).pow(-layer.skew).expand(TOKENS, -1)
        chosen, weights = chances.multinomial(layer.top_k), torch.rand(TOKENS, layer.top_k)
        make = _our_layer if ours else _their_layer
        return make(layer, x.clone().requires_grad_(), chosen, weights, gradient)


def _our_layer(layer: Layer, x, chosen, weights, gradient) -> Callable[[], object]:
    """The weights' gradients are added to fp32 sums, as in every micro-batch but a step's first."""
    shapes = (layer.experts, 2 * layer.width, layer.hidden), (layer.experts, layer.hidden, layer.width)
    up, down = (ops.Weight(0.02 * torch.randn(s, dtype=x.dtype), torch.zeros(s), fresh=False) for s in shapes)
    if layer.fp8:
        narrow_weights(up, down)
    chosen, leaves = chosen.int(), [x, weights.requires_grad_()]

    def run() -> object:
        output = ops.gated_experts(x, weights, ops.group_by_expert(chosen, layer.experts), up, down)
        return torch.autograd.grad(output, leaves, gradient)

    return run


def _their_layer(layer: Layer, x, chosen, weights, gradient) -> Callable[[], object]:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    config = Qwen3MoeConfig(hidden_size=layer.hidden, moe_intermediate_size=layer.width, num_experts=layer.experts)
    config._experts_implementation = "grouped_mm"
    experts, weights = Qwen3MoeExperts(config).to(x.dtype), weights.to(x.dtype).requires_grad_()
    for parameter in experts.parameters():
        parameter.data.normal_(std=0.02)
    compiled, leaves = torch.compile(experts), [x, weights, *experts.parameters()]
    return lambda: torch.autograd.grad(compiled(x, chosen, weights), leaves, gradient)


def warm_up(layer: Layer, ours: bool) -> None:
    layer_pass(layer, ours)()


def time_layer(layer: Layer, ours: bool) -> Figures:
    run = layer_pass(layer, ours)
    seconds = median_seconds(lambda: [run() for _ in range(REPEATS)], 3, torch.device("cuda")) / REPEATS
    figures = {"ms": seconds * 1e3, "tflops": 18 * TOKENS * layer.top_k * layer.hidden * layer.width / seconds / 1e12}
    if ours and layer == Layer():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run()
            torch.cuda.synchronize()
        kernels = [(each.key, each.count, each.device_time_total / 1e3) for each in profile.key_averages()]
        figures["kernels"] = sorted(kernels, key=lambda kernel: -kernel[2])[:8]
    return figures


def train_small(mixture: bool, steps: int, overrides: list[str]) -> Figures:
    model = {"model_type": "qwen3", "hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 128}
    model |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
    if mixture:
        model |= {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        model |= {"norm_topk_prob": True, "router_aux_loss_coef": 0.01}
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "output": Path(folder) / "run",
            "model": {"architecture": model},
            "data": {"train": corpus.validation_text(), "validation_share": 0.1, "sequence_length": 64},
            "training": {"steps": steps, "batch_size": 16, "evaluate_rows": 1024},
            "optimizer": {"lr": 5e-3, "warmup_steps": steps // 20},
            "checkpoint": {"enabled": False},
        }
        broadloom.train(config, overrides)
        last = json.loads((config["output"] / "metrics.jsonl").read_text().splitlines()[-1])
    return {key: last[key] for key in ("validation_loss", "idle_experts", "busiest_expert") if key in last}


def main() -> None:
    usual = [name for name, layer in LAYERS.items() if not layer.fp8]
    given = argument_parser(__doc__, [*LAYERS, "transformers", "quality"], [*usual, "transformers"], 1000).parse_args()
    cases = {}
    for name in (name for name in LAYERS if name in given.cases):
        for system in ["ours"] + ["transformers"] * ("transformers" in given.cases and not LAYERS[name].fp8):
            arguments = LAYERS[name], system == "ours"
            cases[f"{name} {system}"] = Case(partial(time_layer, *arguments), partial(warm_up, *arguments))
    for name in ("mixture", "dense") if "quality" in given.cases else ():
        cases[name] = Case(partial(train_small, name == "mixture", given.steps, given.set))
    results = run_cases(cases, given.output)
    for kernel, calls, milliseconds in results.get("even ours", {}).get("kernels", []):
        print(f"  {milliseconds:6.3f} ms {calls:3} x {kernel[:70]}")
    print_ratios(results, "ms", [(f"{name} transformers", f"{name} ours") for name in LAYERS])
    print_ratios(results, "validation_loss", [("mixture", "dense")])
    raise SystemExit(len(results) < len(cases))


if __name__ == "__main__":
    main()
