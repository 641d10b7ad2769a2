"""SmolLM3: Llama with no RoPE in every fourth layer. Those layers may have a window."""

from typing import Any, ClassVar, Literal

from broadloom.errors import ConfigError
from broadloom.spec.families.alternating import Alternating
from broadloom.spec.families.base import Size
from broadloom.spec.families.llama import Llama
from broadloom.spec.rope import Rope


class SmolLM3(Llama, Alternating):
    class_name = "SmolLM3ForCausalLM"
    rope_defaults: ClassVar = {"rope_theta": 2e6}

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 128004
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    no_rope_layers: list[Literal[0, 1]] | None = None  # despite its name, 1 is a layer with RoPE
    no_rope_layer_interval: Size = 4

    def turns(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        if layer >= len(self.no_rope_layers):
            raise ConfigError("no_rope_layers", f"needs an entry for each of the {self.num_hidden_layers} layers.")
        return self.no_rope_layers[layer] == 1

    def rope(self, layer: int) -> Rope | None:
        return super().rope(layer) if self.turns(layer) else None

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window and not self.turns(layer)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"no_rope_layers": [int(self.turns(n)) for n in range(self.num_hidden_layers)]}
