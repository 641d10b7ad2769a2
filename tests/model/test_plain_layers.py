"""A new layer is a spec and a module in plain torch, and the engine needs no word of it."""

from dataclasses import dataclass, replace
from unittest.mock import patch

import pytest
import torch.nn.functional as F

from broadloom import BroadloomError
from broadloom.model.layers.base import Layer
from broadloom.model.transformer import MODULES
from broadloom.spec import layers as specs
from broadloom.spec.cost import Cost
from broadloom.spec.families import Llama
from tests.ranks import run_ranks
from tests.training.harness import assert_same_tensors, make_config, merge, run_alone, take_steps


@dataclass(frozen=True)
class PlainSpec(specs.Layer):
    fused: specs.FeedForward

    def parts(self):
        return self.fused.parts()

    def cost(self, usage):
        return Cost(kept=usage.size(4 * self.fused.width))


class Plain(Layer):
    def __init__(self, spec, scope):
        self.weights = [scope[parameter.name] for parameter in spec.parameters()]

    def __call__(self, x, batch):
        gate, up, down = (weight.tensor(x) for weight in self.weights)
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


class Forgetful(Plain):
    def __call__(self, x, batch):
        return F.linear(F.linear(x, self.weights[1].data), self.weights[2].tensor(x))


def steps_with(module, config):
    def block(self, layer, original=Llama.block):
        block = original(self, layer)
        return replace(block, feed_forward=replace(block.feed_forward, layer=PlainSpec(block.feed_forward.layer)))

    with patch.object(Llama, "block", block), patch.dict(MODULES, {PlainSpec: module}):
        return take_steps(config)


@pytest.mark.parametrize("parallel", ["zero: 3", "pipeline: 2", "tensor: 2"])
@pytest.mark.slow
def test_a_layer_in_plain_torch_takes_the_fused_ones_steps(parallel):
    settings = "training.recompute_layers=1", "model.architecture.num_hidden_layers=5"
    plain = merge(run_ranks(steps_with, 2, Plain, make_config(*settings, f"parallel={{{parallel}}}")))
    fused = run_alone(make_config(*settings))
    assert_same_tensors(plain.gradients[1], fused.gradients[1])
    assert_same_tensors(plain.weights, fused.weights)


def test_a_trained_weight_that_gets_no_gradient_is_an_error():
    with pytest.raises(BroadloomError, match=r"mlp\.gate_proj\.weight is trained, but .* no gradient"):
        steps_with(Forgetful, make_config())
