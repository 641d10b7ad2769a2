"""An optimizer's state. A shard falls into segments, each a run of parameters that one rule updates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from broadloom.engine.expansion import CHUNK, Expansion
from broadloom.engine.state import Stretch, UnitState
from broadloom.ops.optim.compact import Master, Moment
from broadloom.plan.layout.buffers import FlatLayout
from broadloom.spec.optimizers import GROUP, OptimizerSpec, Rule

Zeros = Callable[[int, torch.dtype], Tensor]


@dataclass(frozen=True)
class Segment:
    layout: FlatLayout
    span: range  # in the whole flat buffer
    primary: bool
    rule: Rule
    gradient: Tensor
    master: Master
    moments: tuple[Moment, ...]

    @property
    def decayed(self) -> int:
        return min(max(self.layout.decayed - self.span.start, 0), len(self.span))

    def stretch(self) -> Stretch:
        """The live state in fp32."""
        shadow, rest = self.master
        tensors: list[Tensor | Expansion] = [shadow if rest is None else rest, *(each.values for each in self.moments)]
        if self.rule.compact:
            tensors = [Expansion(self._read_master, shadow.shape)]
            tensors += [Expansion(partial(self._read_moment, moment), shadow.shape) for moment in self.moments]
        return Stretch(
            self.layout, self.span, dict(zip(("weight", *self.rule.state), tensors, strict=True)), self.primary
        )

    def filling(self, moments: bool) -> Iterator[Stretch]:
        """Stretches to write fp32 values to. Each reaches the state and the shadow when the next is asked for."""
        shadow, rest = self.master
        if not self.rule.compact:
            yield self.stretch()
            if rest is not None:
                shadow.copy_(rest.to(shadow.device))  # or the host would cast it
            return
        names = ("weight", *self.rule.state) if moments else ("weight",)
        for start in range(0, len(self.span), CHUNK):
            part = slice(start, start + CHUNK)
            tensors = {name: torch.zeros(len(self.span[part]), device=shadow.device) for name in names}
            yield Stretch(self.layout, self.span[part], tensors, self.primary)
            self.master.part(part).write(tensors["weight"])
            for name, moment in zip(names[1:], self.moments, strict=False):
                moment.part(part).write(tensors[name])

    def _read_master(self, start: int, stop: int) -> Tensor:
        return self.master.part(slice(start, stop)).read()

    def _read_moment(self, moment: Moment, start: int, stop: int) -> Tensor:
        return moment.part(slice(start - start % GROUP, stop)).read(self.gradient.device)[start % GROUP :]


def rule_spans(layout: FlatLayout, spec: OptimizerSpec, shard: range) -> Iterator[tuple[Rule, range]]:
    runs = [(rule, next(run).offset) for rule, run in groupby(layout.entries, lambda e: spec.rule_for(e.parameter))]
    for (rule, start), stop in zip(runs, [*(start for _, start in runs[1:]), layout.size], strict=False):
        if span := range(max(start, shard.start), min(stop, shard.stop)):
            yield rule, span


def allocate(unit: UnitState, shard: range, spec: OptimizerSpec, zeros: Zeros) -> list[Segment]:
    def segment(rule: Rule, span: range) -> Segment:
        own, size = slice(span.start - shard.start, span.stop - shard.start), len(span)
        kinds = (torch.int8, torch.int8, torch.uint8) if rule.compact else (torch.float32,) * 3
        master = Master(unit.shadow[own], None if unit.shadow.dtype == torch.float32 else zeros(size, kinds[0]))
        moments = tuple(
            Moment(zeros(size, kind), zeros(-(-size // GROUP), torch.float32) if rule.compact else None)
            for kind in kinds[1 : 1 + len(rule.state)]
        )
        return Segment(unit.layout.trained, span, unit.primary, rule, unit.gradient[own], master, moments)

    return [segment(*each) for each in rule_spans(unit.layout.trained, spec, shard)]
