"""Steps that are replayed as a CUDA graph, and the fixed shapes that they need."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from broadloom.errors import ConfigError
from broadloom.training import trainer
from broadloom.training.objectives import run_objective
from broadloom.training.startup import setup
from tests.training.harness import RandomRows, assert_same_tensors, make_config, run_alone
from tests.training.test_layouts import MANY_HEADS, ON_GPU, RECOMPUTED, SFT, SPARSE

GRAPH = "training.cuda_graph=true"


def without_replay(config, steps):
    """The shapes of a graph's steps, run as usual."""
    with (
        patch.object(trainer, "GraphedPass", lambda: run_objective),
        patch.object(setup, "uses_graph", lambda *_: True),
    ):
        return run_alone(config, steps)


@pytest.mark.parametrize("settings", [(), SFT, ("training.micro_batch_size=2", *SPARSE)])
def test_fixed_shapes_change_no_gradient(settings):
    config = make_config(*settings, **MANY_HEADS)
    actual, expected = without_replay(config, steps=2), run_alone(config)
    assert actual.metrics[-1] == pytest.approx(expected.metrics[-1], rel=1e-5)
    assert_same_tensors(actual.gradients[-1], expected.gradients[-1])


def test_a_graph_is_refused_by_name():
    with pytest.raises(ConfigError, match=r"training\.cuda_graph.*needs a GPU"):
        run_alone(make_config(GRAPH))


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [(), (*SFT, "model.lora={rank: 8}"), SPARSE + RECOMPUTED])
def test_replayed_steps_are_bitwise_the_usual_ones(settings):
    """The documents get more numerous after four steps, so the graph is recorded twice."""

    def read(self, start, stop, usual=RandomRows.read):
        rows = usual(self, start, stop)
        return replace(rows, positions=rows.positions % 4) if start >= 20 else rows

    config = make_config(GRAPH, "training.device=cuda", "training.micro_batch_size=2", *settings, **MANY_HEADS | ON_GPU)
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    with patch.object(RandomRows, "read", read):
        expected = without_replay(config, steps=9)
        with patch.object(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph)):
            actual = run_alone(config, steps=9)
    assert len(graphs) >= 5 and len(set(graphs)) == 2
    assert actual.metrics == expected.metrics and actual.score == expected.score
    assert_same_tensors(actual.weights, expected.weights, tolerance=0)
