"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped activation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, PositiveFloat

from broadloom.errors import ConfigError
from broadloom.spec.families.alternating import Alternating
from broadloom.spec.families.base import Size
from broadloom.spec.families.mixture import Mixture
from broadloom.spec.layers import Attention, Experts, Router
from broadloom.spec.rope import RopeSettings

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Mixture, Alternating):
    class_name = "GptOssForCausalLM"
    rope_defaults: ClassVar = {"rope_theta": 150_000.0}
    count_keys = ("num_local_experts",)
    width_key = "intermediate_size"

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = True
    sliding_window: Size | None = 128
    num_experts_per_tok: Size = 4
    swiglu_limit: PositiveFloat = 7.0
    swiglu_alpha: PositiveFloat = 1.702
    quantization_config: dict[str, Any] | None = Field(None, exclude=True)

    def attention(self, layer: int) -> Attention:
        bias = self.attention_bias
        return replace(super().attention(layer), qkv_bias=bias, output_bias=bias, sinks=True)

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def experts(self) -> Experts:
        if self.quantization_config and self.quantization_config.get("quant_method") != "mxfp4":
            raise ConfigError("quantization_config", "only MXFP4 is read. Use those weights, or unquantised ones.")
        return replace(super().experts(), stored_as=(), limit=self.swiglu_limit, sharpness=self.swiglu_alpha)

    def router(self) -> Router:
        return replace(super().router(), name="mlp.router", bias=True)

    @classmethod
    def read_rope(cls, config: Mapping[str, Any]) -> dict[str, RopeSettings]:
        return super().read_rope(cls._with_yarn(config))

    @classmethod
    def overridden_rope(cls, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        return super().overridden_rope(cls._with_yarn(base), overrides)

    @staticmethod
    def _with_yarn(config: Mapping[str, Any]) -> Mapping[str, Any]:
        is_given = config.get("rope_parameters") is not None or config.get("rope_scaling")
        return config if is_given else {**config, "rope_parameters": _YARN}
