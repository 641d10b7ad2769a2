"""Phi-3 and Phi-4: stacked weights, a RoPE that may turn only part of a head, and LongRoPE."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, PositiveFloat

from broadloom.spec.families.base import Dropout, RmsFamily, Size
from broadloom.spec.layers import Attention, FeedForward
from broadloom.spec.rope import RopeSettings, gather_rope

_ORIGINAL = "original_max_position_embeddings"


class Phi3(RmsFamily):
    class_name = "Phi3ForCausalLM"
    rope_defaults: ClassVar = {_ORIGINAL: 4096}
    own_rope_keys = (_ORIGINAL,)
    partial_rope = True

    max_position_embeddings: Size = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    pad_token_id: int | None = 32000
    sliding_window: Size | None = None
    resid_pdrop: Dropout = Field(None, exclude=True)
    embd_pdrop: Dropout = Field(None, exclude=True)

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), stacked_name="self_attn.qkv_proj")

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def feed_forward(self, layer: int) -> FeedForward:
        return replace(super().feed_forward(layer), stacked_name="mlp.gate_up_proj")

    def spelt_rope(self) -> dict[str, Any]:
        return super().spelt_rope() | {_ORIGINAL: self.rope_parameters.original_max_position_embeddings}

    @classmethod
    def read_rope(cls, config: Mapping[str, Any]) -> dict[str, RopeSettings]:
        rope = gather_rope(config)
        if rope.get("rope_type") in ("su", "yarn"):  # LongRoPE's earlier names in this family
            rope["rope_type"] = "longrope"
        return super().read_rope({"rope_parameters": rope})
