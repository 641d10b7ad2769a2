"""Ministral, whose layers alternate as its config lists them, and Ministral 3, whose queries grow with the position."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat

from broadloom.errors import UnsupportedError
from broadloom.spec.families.alternating import Alternating
from broadloom.spec.families.base import Size
from broadloom.spec.families.llama import Mistral
from broadloom.spec.layers import Attention
from broadloom.spec.rope import gather_rope, rope_json

_GROWTH = "llama_4_scaling_beta"
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_DEFAULT_ROPE = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, _GROWTH: 0.1}


class Ministral(Alternating):
    class_name = "MinistralForCausalLM"

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072

    def slides(self, layer: int) -> bool:
        return True


class Ministral3(Mistral):
    class_name = "Ministral3ForCausalLM"
    own_rope_keys = (_GROWTH, "max_position_embeddings")

    head_dim: Size | None = 128
    max_position_embeddings: Size = 262144
    rms_norm_eps: PositiveFloat = 1e-5
    pad_token_id: int | None = 11
    sliding_window: Size | None = None

    def attention(self, layer: int) -> Attention:
        attention, growth = super().attention(layer), self.rope_parameters.llama_4_scaling_beta
        if not (attention.rope and attention.rope.original_positions):
            raise UnsupportedError("rope_parameters", "Ministral 3 needs a scaling with an original length, like yarn.")
        return replace(attention, query_growth=growth)

    def spelt_rope(self) -> dict[str, Any]:
        return rope_json(self.rope_of(self.rope_parameters), **{_GROWTH: self.rope_parameters.llama_4_scaling_beta})

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Any:
        return super().read(_with_rope(config))

    @classmethod
    def overridden_rope(cls, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        return super().overridden_rope(base if "rope_type" in gather_rope(overrides) else _with_rope(base), overrides)


def _with_rope(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config if "rope_type" in gather_rope(config) else {**config, "rope_parameters": _DEFAULT_ROPE}
