"""The running samples' state on the device, and the step that moves them on with no help from the host."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from broadloom.generation.decoder import Decoder
from broadloom.generation.sampling import MAX_ALTERNATIVES, Sample, Score
from broadloom.ops.dispatch import upload
from broadloom.ops.logits.sampling import IDLE, Choice, Progress, draw, lowest_kept, move_on

# A row's state is a column of int64, so that one copy moves it. Two fields hold float64 bits. Stop tokens come last.
ROW, TOKEN, POSITION, LAST_POSITION, KEY, TOP_K, TEMPERATURE, TOP_P, STOPS = range(9)
SMALLEST_GRAPH = 8  # rows; fewer take no less time


class Draws:
    """What some steps chose for some samples, on its way to the host."""

    def __init__(self, samples: Sequence[Sample], values: Tensor) -> None:
        self.samples, self._values = samples, values.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def wait(self) -> NDArray[np.float64]:
        """[samples, steps, fields]: a token, its log-probability, and then what `to_scores` reads."""
        if self._arrived:
            self._arrived.synchronize()
        return self._values.numpy().transpose(2, 0, 1)


class RunningBatch:
    def __init__(self, decoder: Decoder, rows: int) -> None:
        self._decoder, self._device = decoder, decoder.device
        self._state = torch.zeros(STOPS, rows, dtype=torch.int64, device=self._device)  # by row
        self._stepping = self._state.clone()  # of the rows that take the next steps, side by side
        self._drawn = torch.zeros(3 + 2 * MAX_ALTERNATIVES, rows, dtype=torch.float64, device=self._device)
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def start(self, rows: dict[Sample, int], logits: Tensor) -> Draws:
        """Take in samples whose tokens so far have been prefilled, and draw the next one for each."""
        samples = list(rows)
        if (lacking := STOPS + max(len(sample.stops) for sample in samples) - len(self._state)) > 0:
            self._state = torch.nn.functional.pad(self._state, (0, 0, 0, lacking), value=-1)
            self._stepping, self._graphs = self._state.clone(), {}
        columns = [_column(sample, row, len(self._state)) for sample, row in rows.items()]
        state = upload(np.stack(columns, axis=1), self._device)
        truncates, scored = _needs(samples)
        self._choose(state, logits, truncates, scored)
        self._state[:, state[ROW]] = state
        return Draws(samples, self._results(len(samples), scored)[None].clone())

    def run(self, rows: dict[Sample, int], steps: int, graph_key: Hashable | None) -> Draws:
        """Queue some steps. With a `graph_key` from the decoder they replay a CUDA graph, padded with idle rows."""
        samples, count = list(rows), len(rows)
        index = upload(np.array(list(rows.values())), self._device)
        self._stepping[:, :count] = self._state[:, index]
        self._stepping[POSITION, count:] = IDLE
        width = count if graph_key is None else min(_padded(count), self._state.shape[1])
        truncates, scored = _needs(samples)
        step, results = partial(self._step, width, truncates, scored), self._results(count, scored)
        values = results.new_empty((steps, *results.shape))
        for value in values:
            if graph_key is None:
                step()
            else:
                self._replay((graph_key, width, truncates, scored), step)
            value.copy_(results)
        self._state[:, index] = self._stepping[:, :count]
        return Draws(samples, values)

    def _results(self, count: int, scored: bool) -> Tensor:
        return self._drawn[: None if scored else 2, :count]

    def _step(self, width: int, truncates: bool, scored: bool) -> None:
        state = self._stepping[:, :width]
        self._choose(state, self._decoder.step(state[ROW], state[TOKEN], state[POSITION]), truncates, scored)

    def _choose(self, state: Tensor, logits: Tensor, truncates: bool, scored: bool) -> None:
        position, (temperature, top_p) = state[POSITION], state[TEMPERATURE:STOPS].view(torch.float64)
        choice, drawn = Choice(state[KEY], position, temperature, state[TOP_K], top_p), self._drawn[:, : len(logits)]
        tokens, logprobs = draw(logits, choice, lowest_kept(logits, choice) if truncates else None)
        move_on(tokens, logprobs, Progress(state[TOKEN], position, state[LAST_POSITION], state[STOPS:]), drawn)
        if scored:
            scores = score(logits, tokens, MAX_ALTERNATIVES).T
            drawn[2 : 2 + len(scores)] = scores

    def _replay(self, key: Hashable, step: Callable[[], None]) -> None:
        """The first step of a kind really runs, which compiles its kernels. Capturing runs nothing."""
        if key in self._graphs:
            return self._graphs[key].replay()
        step()
        stream, anchor = _capture_place(self._device)
        self._graphs[key] = _capture(step, stream, anchor.pool())
        return None


def score(logits: Tensor, tokens: Tensor, count: int) -> Tensor:
    """For each row, its token's log-probability, and then the `count` likeliest tokens, each followed by its own."""
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
    best = logprobs.topk(min(count, logits.shape[1]))
    pairs = torch.stack([best.indices.double(), best.values.double()], dim=2).flatten(1)
    return torch.cat([logprobs.gather(1, tokens[:, None]).double(), pairs], dim=1)


def to_scores(rows: list[list[float]], count: int) -> list[Score]:
    return [Score(own, list(zip(map(int, rest[::2]), rest[1::2], strict=True))[:count]) for own, *rest in rows]


def _column(sample: Sample, row: int, height: int) -> NDArray[np.int64]:
    sampling, column = sample.sampling, np.full(height, -1, np.int64)
    top_k, last = min(sampling.top_k or 0, 2**31), len(sample.prompt) - 1
    column[:TEMPERATURE] = row, 0, last + len(sample.tokens), last + sample.budget - 1, sample.key, top_k
    column[TEMPERATURE:STOPS].view(np.float64)[:] = min(sampling.temperature, 1e30), sampling.top_p
    column[STOPS : STOPS + len(sample.stops)] = list(sample.stops)
    return column


def _needs(samples: Sequence[Sample]) -> tuple[bool, bool]:
    """Top-k, top-p and alternatives each cost passes over the logits, so a step has them only if a sample asks."""
    return any(one.sampling.truncates for one in samples), any(one.alternatives is not None for one in samples)


def _padded(count: int) -> int:
    return max(SMALLEST_GRAPH, min(1 << (count - 1).bit_length(), -(-count // 128) * 128))


def _capture(work: Callable[[], object], stream: torch.cuda.Stream, pool: object = None) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would wait for the device, and give all cached memory back to the driver."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
        try:
            work()
        finally:
            graph.capture_end()
    return graph


@cache
def _capture_place(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph that keeps one pool alive for all steps' activations. A pool for each would pile up."""
    stream = torch.cuda.Stream(device)
    return stream, _capture(partial(torch.zeros, 1, device=device), stream)
