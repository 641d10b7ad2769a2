"""What the families with experts share."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field, NonNegativeFloat

from broadloom.errors import ConfigError, UnsupportedError
from broadloom.spec.families.base import RmsFamily, Size
from broadloom.spec.layers import Block, Experts, FeedForward, Router
from broadloom.spec.layers.experts import MULTIPLE


class Mixture(RmsFamily):
    count_keys: ClassVar[tuple[str, ...]] = ("num_experts", "num_local_experts")  # transformers takes either
    default_count: ClassVar[int] = 128
    width_key: ClassVar[str] = "moe_intermediate_size"

    num_experts: Size | None = Field(None, exclude=True)
    num_local_experts: Size | None = Field(None, exclude=True)
    num_experts_per_tok: Size = 8
    output_router_logits: bool = False
    router_aux_loss_coef: NonNegativeFloat = 0.001

    def block(self, layer: int) -> Block:
        block = super().block(layer)
        if not self.has_experts(layer):
            return block
        return replace(block, feed_forward=replace(block.feed_forward, layer=self.experts()))

    def has_experts(self, layer: int) -> bool:
        return True

    def experts(self) -> Experts:
        for key in ("hidden_size", self.width_key):
            if getattr(self, key) % MULTIPLE:
                raise UnsupportedError(key, f"is {getattr(self, key)}, but experts need a multiple of {MULTIPLE}.")
        stored_as = tuple(f"mlp.experts.{{}}.{name}_proj.weight" for name in ("gate", "up", "down"))
        return Experts(self.router(), getattr(self, self.width_key), stored_as=stored_as)

    def router(self) -> Router:
        if (top_k := self.num_experts_per_tok) > self.count:
            raise ConfigError("num_experts_per_tok", f"is {top_k}, but there are only {self.count} experts.")
        router = Router("mlp.gate", self.hidden_size, self.count, top_k, self.initializer_range)
        return replace(router, loss_weight=self.router_aux_loss_coef, asks_for_loss=self.output_router_logits)

    def shared_expert(self, name: str, width: int) -> FeedForward:
        gate, up, down = (f"{name}.{part}_proj" for part in ("gate", "up", "down"))
        return FeedForward(self.hidden_size, width, self.initializer_range, up_names=(gate, up), down_name=down)

    @cached_property
    def count(self) -> int:
        given = {key: count for key in type(self).model_fields if _is_count(key) and (count := getattr(self, key))}
        if len(set(given.values())) > 1:
            first, *others = given
            raise ConfigError(first, f"and {' and '.join(others)} name the same number, but differ. Give only one.")
        return next(iter(given.values()), self.default_count)

    def settings(self) -> dict[str, Any]:
        spelt = [key for key in type(self).model_fields if _is_count(key) and getattr(self, key)]
        return super().settings() | dict.fromkeys([*self.count_keys, *spelt], self.count)

    @classmethod
    def overridden(cls, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        count = next((value for key, value in overrides.items() if _is_count(key)), None)
        others = [key for key in base if _is_count(key) and key not in overrides and count]
        return super().overridden(base, overrides) | dict.fromkeys(others, count)


def _is_count(key: str) -> bool:
    return key in ("num_experts", "num_local_experts", "n_routed_experts")
