"""Granite: Llama with constant factors on the embedding, the scores, each branch and the logits."""

from dataclasses import replace

from pydantic import PositiveFloat

from broadloom.spec.families.llama import Llama
from broadloom.spec.layers import Attention, Block, Embedding, Head


class Granite(Llama):
    class_name = "GraniteForCausalLM"

    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.embedding_multiplier)

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), scale=self.attention_multiplier)

    def block(self, layer: int) -> Block:
        block, scale = super().block(layer), self.residual_multiplier
        return Block(replace(block.mixer, scale=scale), replace(block.feed_forward, scale=scale))

    def head(self) -> Head:
        return replace(super().head(), scale=1 / self.logits_scaling)
