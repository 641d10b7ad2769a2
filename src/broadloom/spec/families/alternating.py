"""What the families share whose layers alternate between a window and full attention."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from broadloom.errors import ConfigError
from broadloom.spec.families.base import LayerTypes, RmsFamily, Size, kept_layer_types
from broadloom.spec.layers import Attention
from broadloom.spec.rope import Rope, RopeSettings, gather_rope, override_rope, rope_json

_KINDS = ("full_attention", "sliding_attention")


class Alternating(RmsFamily):
    sliding_window: Size | None = 4096
    layer_types: LayerTypes | None = None

    @abstractmethod
    def slides(self, layer: int) -> bool:
        """Where the config has no `layer_types`."""

    def window(self, layer: int) -> int | None:
        types = self.layer_types
        slides = self.slides(layer) if types is None else types[layer : layer + 1] == ["sliding_attention"]
        return self.sliding_window if slides else None

    def takes_pattern(self, attention: Attention) -> bool:
        return attention.window is None

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"layer_types": self.spelt_layer_types()}

    @classmethod
    def overridden(cls, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        return super().overridden(base, overrides) | kept_layer_types(base, overrides)


class TwoRopes(Alternating):
    """Layers with a window have a RoPE of their own. `rope_scaling` is for the others alone."""

    sliding_theta_key: ClassVar[str | None] = None  # before transformers 5
    sliding_theta: ClassVar[float]

    sliding_rope: RopeSettings = Field(exclude=True)

    def rope(self, layer: int) -> Rope:
        return self.rope_of(self.sliding_rope if self.window(layer) else self.rope_parameters)

    def spelt_rope(self) -> dict[str, Any]:
        full, sliding = (rope_json(self.rope_of(each)) for each in (self.rope_parameters, self.sliding_rope))
        by_kind = dict(zip(_KINDS, (full["rope_parameters"], sliding["rope_parameters"]), strict=True))
        theta = {self.sliding_theta_key: sliding["rope_theta"]} if self.sliding_theta_key else {}
        return theta | full | {"rope_parameters": by_kind}

    @classmethod
    def read_rope(cls, config: Mapping[str, Any]) -> dict[str, RopeSettings]:
        full, sliding = cls._by_kind(config)
        sliding = {"rope_parameters": {"rope_theta": cls.sliding_theta} | gather_rope(sliding)}
        return super().read_rope(full) | {"sliding_rope": super().read_rope(sliding)["rope_parameters"]}

    @classmethod
    def overridden_rope(cls, base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(_KINDS, map(override_rope, cls._by_kind(base), cls._by_kind(overrides)), strict=True))

    @classmethod
    def _by_kind(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """For each kind of layer, the keys as a model with one RoPE would spell them."""
        nested = config.get("rope_parameters") or {}
        if not isinstance(nested, dict) or any(key not in _KINDS for key in nested):
            raise ConfigError("rope_parameters", f"should have a mapping for each of {' and '.join(_KINDS)}.")
        full, sliding = map(nested.get, _KINDS)
        own = {key: config[key] for key in ("rope_theta", "rope_scaling") if key in config}
        if isinstance(full, dict) and isinstance(own.get("rope_scaling"), dict):
            full = full | own.pop("rope_scaling")
        sliding_theta = config.get(cls.sliding_theta_key) if cls.sliding_theta_key else None
        return own | {"rope_parameters": full}, {"rope_theta": sliding_theta, "rope_parameters": sliding}
