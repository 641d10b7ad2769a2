"""A step's forward and backward passes as one CUDA graph, for models so small that launches would bound them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from broadloom.engine.engine import Engine
from broadloom.training.batches import MicroBatch
from broadloom.training.objectives import Objective, run_objective


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    sums: Tensor


class GraphedPass:
    """Stands in for `run_objective`. The first step of a shape runs as usual and compiles; the second is recorded."""

    def __init__(self) -> None:
        self._signature: object = None
        self._recording: _Recording | None = None

    def __call__(self, engine: Engine, objective: Objective, micro_batches: list[MicroBatch], scale: Tensor) -> Tensor:
        inputs = [scale, *(tensor for batch in micro_batches for tensor in batch.tensors())]
        signature = objective, [tensor.shape for tensor in inputs]
        if signature != self._signature:
            if self._recording:
                torch.cuda.synchronize()  # its last replay may still be using its memory
                self._recording = None
                torch.cuda.empty_cache()
            self._signature = signature
            return run_objective(engine, objective, micro_batches, scale)
        if self._recording:
            for recorded, tensor in zip(self._recording.inputs, inputs, strict=True):
                recorded.copy_(tensor)
        else:
            graph = torch.cuda.CUDAGraph()
            # Other threads go on waiting for metrics and checkpoints.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                sums = run_objective(engine, objective, micro_batches, scale)
            self._recording = _Recording(graph, inputs, sums)
        self._recording.graph.replay()
        return self._recording.sums
