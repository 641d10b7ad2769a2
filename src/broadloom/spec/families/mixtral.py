"""Mixtral: Mistral, with experts in every block."""

from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveFloat

from broadloom.errors import UnsupportedError
from broadloom.spec.families.base import Size
from broadloom.spec.families.mixture import Mixture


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

    def settings(self) -> dict[str, Any]:
        if self.router_jitter_noise:
            raise UnsupportedError("router_jitter_noise", "noise on the experts' input isn't supported. Set it to 0.")
        return super().settings()
