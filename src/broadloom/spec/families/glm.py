"""GLM-4.5: sigmoid routers with a moving bias, a shared expert, and a RoPE that turns half of each head."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from broadloom.errors import ConfigError
from broadloom.spec.families.base import Size
from broadloom.spec.families.mixture import Mixture
from broadloom.spec.layers import Attention, Experts, Router


class Glm4Moe(Mixture):
    class_name = "Glm4MoeForCausalLM"
    rope_defaults: ClassVar = {"partial_rotary_factor": 0.5}
    partial_rope = True
    count_keys = ("n_routed_experts",)

    intermediate_size: Size = 10944
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = False
    moe_intermediate_size: Size = 1408
    n_routed_experts: Size | None = Field(None, exclude=True)
    n_shared_experts: Size = 1
    routed_scaling_factor: PositiveFloat = 1.0
    n_group: Size = 1
    topk_group: Size = 1
    first_k_dense_replace: NonNegativeInt = 1
    norm_topk_prob: bool = True
    router_aux_loss_coef: NonNegativeFloat = 0.0001

    def attention(self, layer: int) -> Attention:
        norms = self.head_norms(self.head_size) if self.use_qk_norm else None
        return replace(super().attention(layer), qkv_bias=self.attention_bias, head_norms=norms)

    def has_experts(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace

    def experts(self) -> Experts:
        width = self.moe_intermediate_size * self.n_shared_experts
        return replace(super().experts(), shared=self.shared_expert("mlp.shared_experts", width))

    def router(self) -> Router:
        size, rest = divmod(self.count, self.n_group)
        if rest or (size < 2 and self.n_group > 1):
            raise ConfigError(
                "n_group", f"is {self.n_group}, but must divide the {self.count} experts into twos or more."
            )
        if self.topk_group > self.n_group or self.topk_group * size < self.num_experts_per_tok:
            problem = f"must be at most n_group, and those groups must hold {self.num_experts_per_tok} experts."
            raise ConfigError("topk_group", problem)
        return replace(
            super().router(),
            scoring="sigmoid",
            normalised=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            top_groups=self.topk_group,
            moving_bias="mlp.gate.e_score_correction_bias",
            fp32=True,
        )

    def spelt_rope(self) -> dict[str, Any]:
        return super().spelt_rope() | {"partial_rotary_factor": self.rope_parameters.partial_rotary_factor}
