"""StarCoder2: LayerNorm, biases throughout, and GELU with no gate."""

from dataclasses import replace

from pydantic import Field, NonNegativeFloat, PositiveFloat

from broadloom.spec.families.base import TANH_GELU, Dropout, Family, Size
from broadloom.spec.layers import Attention, FeedForward, Norm


class Starcoder2(Family):
    class_name = "Starcoder2ForCausalLM"
    activations = TANH_GELU

    num_key_value_heads: Size | None = 2
    max_position_embeddings: Size = 4096
    initializer_range: NonNegativeFloat = 0.018042
    tie_word_embeddings: bool = True
    hidden_act: str = "gelu_pytorch_tanh"
    norm_epsilon: PositiveFloat = 1e-5
    use_bias: bool = True
    sliding_window: Size | None = None
    residual_dropout: Dropout = Field(None, exclude=True)
    embedding_dropout: Dropout = Field(None, exclude=True)

    def norm(self, name: str) -> Norm:
        return Norm(name, self.hidden_size, self.norm_epsilon, centred=True)

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=self.use_bias, output_bias=self.use_bias)

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def feed_forward(self, layer: int) -> FeedForward:
        sizes = self.hidden_size, self.intermediate_size, self.initializer_range
        return FeedForward(*sizes, "gelu", self.use_bias, up_names=("mlp.c_fc",), down_name="mlp.c_proj")
