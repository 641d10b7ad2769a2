"""Mixtral: Mistral, with experts in every block."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveFloat

from broadloom.errors import UnsupportedError
from broadloom.spec.families.base import Size
from broadloom.spec.families.mixture import Mixture
from broadloom.spec.layers import Experts


class Mixtral(Mixture):
    class_name = "MixtralForCausalLM"
    rope_defaults: ClassVar = {"rope_theta": 1e6}
    default_count = 8
    width_key = "intermediate_size"

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: Size | None = None
    num_experts_per_tok: Size = 2
    router_jitter_noise: NonNegativeFloat = 0.0

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def experts(self) -> Experts:
        names = tuple(f"block_sparse_moe.experts.{{}}.{name}.weight" for name in ("w1", "w3", "w2"))
        router = replace(self.router(), stored_as=("block_sparse_moe.gate.weight",))
        return replace(super().experts(), router=router, stored_as=names)

    def settings(self) -> dict[str, Any]:
        if self.router_jitter_noise:
            raise UnsupportedError("router_jitter_noise", "noise on the experts' input isn't supported. Set it to 0.")
        return super().settings()
