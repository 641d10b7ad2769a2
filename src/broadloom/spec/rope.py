"""RoPE in a config.json: `rope_theta` and `rope_scaling` before transformers 5, `rope_parameters` since."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from broadloom.errors import ConfigError, UnsupportedError, suggestion

_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")
_ORIGINAL = "original_max_position_embeddings"
ROPE_KEYS = ("rope_parameters", "rope_scaling", _ORIGINAL, *_TOP_LEVEL)

# The fields of `Rope` that each kind reads, and their keys.
_FIELDS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "proportional": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "original_positions": _ORIGINAL,
        "low_frequency_factor": "low_freq_factor",
        "high_frequency_factor": "high_freq_factor",
    },
    "yarn": {
        "original_positions": _ORIGINAL,
        **{name: name for name in ("factor", "beta_fast", "beta_slow", "truncate", "attention_factor")},
    },
    "longrope": {
        "original_positions": _ORIGINAL,
        **{name: name for name in ("factor", "short_factor", "long_factor", "attention_factor")},
    },
}


@dataclass(frozen=True)
class Rope:
    dim: int  # the channels of a head that turn
    theta: float = 10_000.0
    kind: Literal["default", "linear", "proportional", "llama3", "yarn", "longrope"] = "default"
    factor: float = 1.0
    original_positions: int = 0
    low_frequency_factor: float = 1.0  # llama3
    high_frequency_factor: float = 4.0  # llama3
    beta_fast: float = 32.0  # YaRN
    beta_slow: float = 1.0  # YaRN
    truncate: bool = True  # YaRN
    attention_factor: float = 1.0  # multiplies the cosines and sines
    short_factor: tuple[float, ...] = ()  # LongRoPE's stretch of each pair, for documents within the original length
    long_factor: tuple[float, ...] = ()  # and for longer ones
    share: float = 1.0  # of a head that `dim` is; if it is proportional, of its pairs that don't stand still

    @property
    def stretched_positions(self) -> int:
        """With YaRN, a config may declare the length before the stretch."""
        return int(self.original_positions * self.factor) if self.kind == "yarn" else 0


class RopeSettings(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    rope_type: str = "default"
    rope_theta: Annotated[float, Field(gt=1)] = 10_000.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1.0
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    short_factor: list[PositiveFloat] | None = None
    long_factor: list[PositiveFloat] | None = None
    llama_4_scaling_beta: NonNegativeFloat = 0.0  # only Ministral 3 reads it
    mrope_section: list[int] | None = None  # Qwen3.5 hands these two on
    mrope_interleaved: bool | None = None


def gather_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Both spellings as one mapping, with the precedence that transformers gives them."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    nested = config.get(key) or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise ConfigError(key, "should be one mapping for all layers, such as {rope_type: yarn, factor: 4}.")
    gathered = {name: config.get(name) for name in _TOP_LEVEL} | {"rope_type": nested.get("type")} | nested
    gathered |= {"type": None, _ORIGINAL: config.get(_ORIGINAL, nested.get(_ORIGINAL))}
    return {name: value for name, value in gathered.items() if value is not None}


def override_rope(base: Mapping[str, Any], overrides: Mapping[str, Any], own: Collection[str] = ()) -> dict[str, Any]:
    """The user's settings win in either spelling. Another kind of scaling, or `null`, keeps only the base's theta.

    `own` are the keys that the family has with any kind.
    """
    old, new = gather_rope(base), gather_rope(overrides)
    cleared = overrides.get("rope_scaling", True) is None and not overrides.get("rope_parameters")
    if cleared or new.get("rope_type", old.get("rope_type")) != old.get("rope_type"):
        old = {name: old[name] for name in (*_TOP_LEVEL, *own) if name in old}
    merged = old | new
    kind = str(merged.get("rope_type", "default"))
    known = {"rope_type", *_TOP_LEVEL, *own, *_FIELDS.get(kind, {}).values()}
    known |= {"mscale", "mscale_all_dim"} if kind == "yarn" else set()
    for name in new:
        if kind in _FIELDS and name not in known:
            raise ConfigError("rope_parameters", f"rope_type {kind} has no setting {name}.{suggestion(name, known)}")
    return merged


def rope_from(settings: RopeSettings, head_dim: int, max_positions: int) -> Rope:
    kind: Any = settings.rope_type
    if kind not in _FIELDS:
        raise UnsupportedError("rope_parameters", f"rope_type {kind} isn't supported. These are: {', '.join(_FIELDS)}.")
    share = settings.partial_rotary_factor
    if (dim := head_dim if kind == "proportional" else int(head_dim * share)) % 2 or not dim:
        raise UnsupportedError("partial_rotary_factor", f"turns {dim} channels of a head, but RoPE turns pairs.")
    values = settings.model_dump() | _derived(settings, max_positions)
    _check_values(kind, values, dim)
    fields = {name: values[key] for name, key in _FIELDS[kind].items()}
    return Rope(dim, settings.rope_theta, kind, share=share, **fields)


def rope_json(rope: Rope, **own: Any) -> dict[str, Any]:
    """Both spellings, since a reader that knows only one would fall back to the default without a word."""
    scaling = {"rope_type": rope.kind} | {key: getattr(rope, name) for name, key in _FIELDS[rope.kind].items()}
    scaling = {key: list(value) if isinstance(value, tuple) else value for key, value in scaling.items()} | own
    common = {"rope_theta": rope.theta} | ({"partial_rotary_factor": rope.share} if rope.share < 1 else {})
    return common | {"rope_scaling": None if rope.kind == "default" else scaling, "rope_parameters": scaling | common}


def _derived(settings: RopeSettings, max_positions: int) -> dict[str, Any]:
    """The keys whose defaults depend on the kind, or on other keys."""
    kind, original = settings.rope_type, settings.original_max_position_embeddings or max_positions
    if kind == "proportional":
        return {"factor": settings.factor or 1.0}
    if kind not in ("yarn", "longrope"):
        return {_ORIGINAL: original}
    factor = settings.factor or max_positions / original
    usual = _yarn_attention_factor(settings, factor) if kind == "yarn" else _longrope_attention_factor(original, factor)
    return {
        _ORIGINAL: original,
        "factor": factor,
        "attention_factor": settings.attention_factor or usual,
        "short_factor": tuple(settings.short_factor or ()),
        "long_factor": tuple(settings.long_factor or ()),
    }


def _check_values(kind: str, values: Mapping[str, Any], dim: int) -> None:
    for key in _FIELDS[kind].values():
        if values[key] is None:
            raise ConfigError("rope_parameters", f"rope_type {kind} needs {key}.")
        if key in ("short_factor", "long_factor") and len(values[key]) != dim // 2:
            raise ConfigError("rope_parameters", f"{key} needs a number for each of a head's {dim // 2} pairs.")
    if kind == "llama3" and values["high_freq_factor"] < values["low_freq_factor"]:
        raise ConfigError("rope_parameters", "high_freq_factor is below low_freq_factor.")


def _longrope_attention_factor(original: int, factor: float) -> float:
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))


def _yarn_attention_factor(settings: RopeSettings, factor: float) -> float:
    def scale(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1.0)) + 1.0

    if settings.mscale and settings.mscale_all_dim:
        return scale(settings.mscale) / scale(settings.mscale_all_dim)
    return scale(1.0)
