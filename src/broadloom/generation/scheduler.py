"""Continuous batching: a waiting sample takes a row as soon as one is free and the cache has room for it.

On a GPU the host queues several steps at once, and reads what they drew while the next ones run. A row that draws a
stop token goes idle by itself meanwhile.
"""

import math
import time
from collections import deque
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from broadloom.errors import BroadloomError
from broadloom.generation.batch import Draws, RunningBatch, score, to_scores
from broadloom.generation.decoder import Decoder, Prefill
from broadloom.generation.sampling import Sample
from broadloom.ops.dispatch import upload

STEPS_AT_ONCE = 8
LOOKAHEAD = 256  # tokens of room that a row is given at a time
NOT_FINITE = "The model's logits aren't finite. Its weights are damaged, or its run had diverged."


@dataclass
class _Seat:
    row: int
    room: int  # tokens
    length: int  # tokens in the row once the queued steps have run


class Scheduler:
    """Call `advance` while it is `busy`. Dropping it frees the cache.

    Running samples take steps between prefills of `prefill_tokens`, or of one prompt if that is longer.
    """

    def __init__(self, decoder: Decoder, rows: int, prefill_tokens: float = math.inf) -> None:
        self.decoder, self._batch, self._prefill_tokens = decoder, RunningBatch(decoder, rows), prefill_tokens
        self.waiting: deque[Sample] = deque()  # neighbours with the same prompt share its prefill
        self.running: dict[Sample, _Seat] = {}  # oldest first
        self._free = list(reversed(range(rows)))
        self._unread: Draws | None = None
        self._just_prefilled = False
        self._vacancies = 0  # rows that stood empty while samples waited, summed over rounds of steps

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running or self._unread)

    def cancel(self, sample: Sample) -> None:
        """End a sample, wherever it is."""
        if sample in self.running:
            self._release(sample)
        elif not sample.done and sample in self.waiting:
            self.waiting.remove(sample)
        sample.cancelled = True

    @torch.no_grad()
    def advance(self) -> list[Sample]:
        """Run a prefill or some steps. Returns the samples that have gained tokens or are done."""
        changed = self._admit() if self._prefill_pays() else []
        self._just_prefilled = bool(changed)
        return changed or self._step()

    def _prefill_pays(self) -> bool:
        """Even a small one takes as long as a round of steps. So a backlog waits until empty rows have cost as much."""
        if not self.running:
            return True
        backlog = len(self.waiting) > len(self._free)
        return not self._just_prefilled and (not backlog or self._vacancies >= len(self.running))

    def _admit(self) -> list[Sample]:
        admitted: list[Sample] = []
        tokens = 0
        while self.waiting and self._free and tokens < self._prefill_tokens:
            sample, row = self.waiting[0], self._free[-1]
            length = len(sample.prompt) + len(sample.tokens)
            room = _room_after(sample, length)
            if not self.decoder.reserve(row, room):
                if self.running:
                    break
                sample.error = BroadloomError(
                    f"There isn't enough memory for a KV cache of {room:,} tokens. "
                    "Shorten the prompt, or lower the number of new tokens."
                )
                return [self.waiting.popleft()]
            self.running[self.waiting.popleft()] = _Seat(self._free.pop(), room, length)
            admitted.append(sample)
            tokens += length
        return self._prefill(admitted) if admitted else []

    def _prefill(self, samples: list[Sample]) -> list[Sample]:
        self._vacancies = 0
        started, rows = time.monotonic(), {sample: self.running[sample].row for sample in samples}
        groups = [list(group) for _, group in groupby(samples, _prefill_of)]
        prompts = [_to_prefill(group, [rows[sample] for sample in group]) for group in groups]
        logits = self.decoder.prefill(prompts)
        if len(groups) < len(samples):
            logits = logits[upload(np.repeat(np.arange(len(groups)), list(map(len, groups))), logits.device)]
        first = self._batch.start(rows, logits)
        changed = self._catch_up() + self._read(first)
        each = (time.monotonic() - started) / sum(len(sample.prompt) for sample in samples)
        for sample in samples:
            sample.prefill_seconds += each * len(sample.prompt)
        return changed

    def _step(self) -> list[Sample]:
        # If the cache is full, the newest sample gives way. It waits, and is prefilled again with what it has drawn.
        while not all(self._make_room(sample, seat) for sample, seat in self.running.items()):
            if self._unread:
                return self._catch_up()
            self.waiting.appendleft(next(reversed(self.running)))
            self._release(self.waiting[0])
        if not self.running:
            return self._catch_up()

        self._vacancies += min(len(self._free), len(self.waiting))
        graph_key = self.decoder.prepare()
        left = max(_final_length(sample) - seat.length for sample, seat in self.running.items())
        steps = 1 if graph_key is None else min(STEPS_AT_ONCE, left)
        draws = self._batch.run({sample: seat.row for sample, seat in self.running.items()}, steps, graph_key)
        for sample, seat in list(self.running.items()):
            seat.length += steps
            if seat.length >= _final_length(sample):  # whatever takes the row next is queued behind these steps
                self._release(sample)
        return self._read(draws) if graph_key is None else self._catch_up(draws)

    def _make_room(self, sample: Sample, seat: _Seat) -> bool:
        if seat.room >= min(seat.length + STEPS_AT_ONCE, _final_length(sample)):
            return True
        room = _room_after(sample, seat.length)
        if reserved := self.decoder.reserve(seat.row, room):
            seat.room = room
        return reserved

    def _catch_up(self, queued: Draws | None = None) -> list[Sample]:
        """Read the draws that were left for later, and leave these instead."""
        earlier, self._unread = self._unread, queued
        return self._read(earlier) if earlier else []

    def _read(self, draws: Draws) -> list[Sample]:
        values, changed, now = draws.wait(), [], time.monotonic()
        tokens, logprobs = values[..., 0].astype(np.int64).tolist(), values[..., 1].tolist()
        for index, sample in enumerate(draws.samples):
            if sample.done:
                continue
            sample.first_time, sample.last_time = sample.first_time or now, now
            count = _take(sample, tokens[index], logprobs[index])
            if sample.alternatives is not None:
                sample.scores += to_scores(values[index, :count, 2:].tolist(), sample.alternatives)
            if sample.done and sample in self.running:
                self._release(sample)
            changed.append(sample)
        return changed

    def _release(self, sample: Sample) -> None:
        self._free.append(self.running.pop(sample).row)
        self.decoder.free(self._free[-1])


def _final_length(sample: Sample) -> int:
    """The last token is drawn but never fed back, so it needs no room."""
    return len(sample.prompt) + sample.budget - 1


def _room_after(sample: Sample, length: int) -> int:
    return min(length + LOOKAHEAD, _final_length(sample))


def _prefill_of(sample: Sample) -> object:
    targets = None if sample.targets is None else (sample.targets.tobytes(), sample.alternatives)
    return sample if sample.tokens else (sample.prompt.tobytes(), sample.budget, targets)


def _to_prefill(group: list[Sample], rows: list[int]) -> Prefill:
    first, targets, count = group[0], group[0].targets, group[0].alternatives or 0
    if first.tokens or targets is None:
        return Prefill(
            np.concatenate([first.prompt, np.array(first.tokens, np.int64)]), rows, reach=_final_length(first)
        )

    def watch(logits: Tensor) -> None:
        following = upload(targets[len(first.target_scores) :][: len(logits)], logits.device)
        scores = to_scores(score(logits, following, count).tolist(), count)
        for sample in group:
            sample.target_scores += scores

    return Prefill(first.prompt, rows, watch, len(first.prompt) - len(targets), _final_length(first))


def _take(sample: Sample, tokens: list[int], logprobs: list[float]) -> int:
    """Append draws up to the sample's end, after which its row was idle. Returns how many."""
    count = min(len(tokens), sample.budget - len(sample.tokens))
    if not sample.stops.isdisjoint(tokens[:count]):
        count = 1 + next(index for index, token in enumerate(tokens) if token in sample.stops)
        sample.finish = "stop_token"
    elif len(sample.tokens) + count == sample.budget:
        sample.finish = "max_new_tokens" if sample.budget == sample.sampling.max_new_tokens else "context"
    if not math.isfinite(sum(logprobs[:count])):
        sample.error = BroadloomError(NOT_FINITE)
    sample.tokens += tokens[:count]
    sample.logprobs += logprobs[:count]
    return count
