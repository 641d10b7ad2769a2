"""What the families share. A family's fields are the keys of its config.json, with transformers' defaults."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, ValidationError

from broadloom.config.schema import SparseAttentionConfig
from broadloom.errors import ConfigError, UnsupportedError
from broadloom.spec.architecture import Architecture
from broadloom.spec.layers import Attention, Block, Branch, Embedding, FeedForward, Head, Norm
from broadloom.spec.parameters import Parameter
from broadloom.spec.rope import Rope, RopeSettings, gather_rope, override_rope, rope_from, rope_json

Size = Annotated[int, Field(gt=0, lt=2**31)]
LayerTypes = list[Literal["full_attention", "sliding_attention"]]
Dropout = NonNegativeFloat | None
TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")

_Model = TypeVar("_Model", bound=BaseModel)


class Family(BaseModel):
    """Llama's pattern. A family overrides the keys and the methods in which it differs."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True, protected_namespaces=())

    class_name: ClassVar[str]  # in transformers
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")  # the names of the one that it has
    activation_key: ClassVar[str] = "hidden_act"
    rope_defaults: ClassVar[dict[str, Any]] = {}
    own_rope_keys: ClassVar[tuple[str, ...]] = ()  # that it has beside those of its kind of RoPE
    partial_rope: ClassVar[bool] = False  # it heeds `partial_rotary_factor`

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Field(gt=0, le=10_000)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    initializer_range: NonNegativeFloat = 0.02
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    attention_dropout: Dropout = Field(None, exclude=True)
    rope_parameters: RopeSettings = Field(exclude=True)

    def block(self, layer: int) -> Block:
        return Block(
            Branch(self.norm("input_layernorm"), self.attention(layer)),
            Branch(self.norm("post_attention_layernorm"), self.feed_forward(layer)),
        )

    @abstractmethod
    def norm(self, name: str) -> Norm:
        """Over the residual stream."""

    def head_norms(self, width: int) -> tuple[Norm, Norm]:
        return replace(self.norm("self_attn.q_norm"), width=width), replace(self.norm("self_attn.k_norm"), width=width)

    def attention(self, layer: int) -> Attention:
        sizes = self.hidden_size, self.num_attention_heads, self.kv_heads, self.head_size
        return Attention(*sizes, self.rope(layer), self.initializer_range, window=self.window(layer))

    def rope(self, layer: int) -> Rope | None:
        return self.rope_of(self.rope_parameters)

    def rope_of(self, settings: RopeSettings) -> Rope:
        return rope_from(settings, self.head_size, self.max_position_embeddings)

    def window(self, layer: int) -> int | None:
        return None

    def feed_forward(self, layer: int) -> FeedForward:
        return FeedForward(self.hidden_size, self.intermediate_size, self.initializer_range)

    def embedding(self) -> Embedding:
        return Embedding(self.table("model.embed_tokens"), self.padding_token)

    def head(self) -> Head:
        return Head(
            self.table("model.embed_tokens" if self.tie_word_embeddings else "lm_head"), self.norm("model.norm")
        )

    def table(self, name: str) -> Parameter:
        shape = self.vocab_size, self.hidden_size
        return Parameter(f"{name}.weight", shape, "embedding", "normal", self.initializer_range, "vocabulary")

    def takes_pattern(self, attention: Attention) -> bool:
        """Whether `model.sparse_attention` applies to this layer."""
        return True

    def settings(self) -> dict[str, Any]:
        """Every key that reaches the mathematics, spelt out so that no reader needs a default."""
        derived = {"num_key_value_heads": self.kv_heads, "head_dim": self.head_size, "pad_token_id": self.padding_token}
        named = {self.activation_key: self.check_activation(), "architectures": [self.class_name]}
        return self.model_dump() | derived | self.spelt_rope() | named

    def spelt_rope(self) -> dict[str, Any]:
        return rope_json(self.rope_of(self.rope_parameters))

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "Family":
        own = {key: value for key, value in config.items() if key in cls.model_fields}
        return typed(cls, own | cls.read_rope(config))

    @classmethod
    def read_rope(cls, config: Mapping[str, Any]) -> dict[str, RopeSettings]:
        settings = typed(RopeSettings, cls.rope_defaults | gather_rope(config), "rope_parameters.")
        if settings.partial_rotary_factor != 1 and not cls.partial_rope:
            raise UnsupportedError("partial_rotary_factor", "this family rotates the whole of each head.")
        return {"rope_parameters": settings}

    @classmethod
    def overridden(cls, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        """The keys whose meaning depends on others, once the user's are laid over a model's own."""
        return {"rope_parameters": cls.overridden_rope(base, overrides)}

    @classmethod
    def overridden_rope(cls, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        return override_rope(base, overrides, cls.own_rope_keys)

    def architecture(self, source: Mapping[str, Any], sparse: SparseAttentionConfig | None) -> Architecture:
        layers = range(self.num_hidden_layers)
        blocks = tuple(self._with_pattern(self.block(layer), layer, sparse) for layer in layers)
        stretched = (rope.stretched_positions for layer in layers if (rope := self.rope(layer)))
        return Architecture(
            model_type=self.model_type,
            embedding=self.embedding(),
            blocks=blocks,
            head=self.head(),
            block_names=tuple(f"model.layers.{layer}" for layer in layers),
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_positions=self.max_position_embeddings,
            context_length=max([self.max_position_embeddings, *stretched]),
            sparse=sparse,
            settings=self.settings(),
            source=dict(source),
        )

    @cached_property
    def kv_heads(self) -> int:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        if heads % kv_heads:
            raise ConfigError("num_key_value_heads", f"is {kv_heads}, but must divide num_attention_heads ({heads}).")
        return kv_heads

    @cached_property
    def head_size(self) -> int:
        heads, hidden = self.num_attention_heads, self.hidden_size
        if self.head_dim is None and hidden % heads:
            raise ConfigError("num_attention_heads", f"is {heads}, but must divide hidden_size ({hidden}).")
        if (size := self.head_dim or hidden // heads) % 2:
            key = "head_dim" if self.head_dim else "num_attention_heads"
            raise ConfigError(key, f"gives heads of size {size}, but RoPE needs an even size.")
        return size

    @property
    def padding_token(self) -> int | None:
        token, size = self.pad_token_id, self.vocab_size
        return token % size if token is not None and -size <= token < size else None

    def spelt_layer_types(self) -> LayerTypes:
        return [
            "sliding_attention" if self.window(layer) else "full_attention" for layer in range(self.num_hidden_layers)
        ]

    def check_activation(self) -> str:
        """Its usual name."""
        key = self.activation_key
        if (name := getattr(self, key)) not in self.activations:
            raise UnsupportedError(key, f"{name!r} isn't supported. This family uses {self.activations[0]}.")
        return self.activations[0]

    def _with_pattern(self, block: Block, layer: int, sparse: SparseAttentionConfig | None) -> Block:
        mixer = block.mixer.layer
        if sparse and layer not in sparse.dense_layers and isinstance(mixer, Attention) and self.takes_pattern(mixer):
            return replace(block, mixer=replace(block.mixer, layer=replace(mixer, sparse=sparse)))
        return block


class RmsFamily(Family):
    """RMSNorm and SwiGLU, under the keys that most families give them."""

    hidden_act: str = "silu"
    rms_norm_eps: PositiveFloat = 1e-6

    def norm(self, name: str) -> Norm:
        return Norm(name, self.hidden_size, self.rms_norm_eps)


def kept_layer_types(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A model keeps the order of its layers if it gets fewer of them, or another window."""
    types, depth = base.get("layer_types"), overrides.get("num_hidden_layers", base.get("num_hidden_layers"))
    reordered = {"layer_types", "sliding_window_pattern", "use_sliding_window", "full_attention_interval"}
    if reordered & set(overrides) or overrides.get("sliding_window", True) is None:
        return {}
    fits = isinstance(types, list) and isinstance(depth, int) and depth <= len(types)
    return {"layer_types": base["layer_types"][:depth]} if fits else {}


def typed(model: type[_Model], values: Mapping[str, Any], prefix: str = "") -> _Model:
    try:
        return model.model_validate(values)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = f"{prefix}{error['loc'][0]}"
        if error["type"] == "missing":
            raise ConfigError(key, "is missing. Every model needs it.") from None
        raise ConfigError(key, f"{error['msg'].removeprefix('Input ')}, not {error['input']!r:.80}.") from None
