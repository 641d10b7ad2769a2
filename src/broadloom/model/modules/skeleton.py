"""A transformers model whose weights have shapes but no memory."""

import copy
import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from broadloom.errors import BroadloomError, ConfigError, suggestion, summary
from broadloom.spec.families.keys import BOOKKEEPING_KEYS
from broadloom.spec.huggingface import laid_over
from broadloom.spec.quantization import is_nf4
from broadloom.spec.rope import ROPE_KEYS

# Each of these can name a kernel that is fetched from the hub.
_KERNEL_KEYS = ("attn_implementation", "_attn_implementation", "experts_implementation", "_experts_implementation")


def import_transformers(reason: str) -> Any:
    try:
        import accelerate  # noqa: F401
        import transformers
    except ImportError:
        raise BroadloomError(f"{reason} That needs an extra: pip install 'broadloom[transformers]'") from None
    return transformers


def model_config(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    """transformers' config object. A `ConfigError` names a key of config.json."""
    transformers = import_transformers("This model runs on transformers' layers.")
    settings = _merged(base, overrides)
    if (kind := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        problem = (
            f"transformers {transformers.__version__} has no model {kind!r:.80}, and a model's own code is never run."
        )
        hint = suggestion(str(kind), transformers.CONFIG_MAPPING.keys()) or " A later transformers may have it."
        raise ConfigError("model_type", problem + hint)
    if not _classes(transformers.CONFIG_MAPPING[kind]):
        raise ConfigError("model_type", f"{kind!r} isn't a causal language model, and only those can be trained.")
    if (quantization := settings.pop("quantization_config", None)) and not is_nf4(quantization):
        raise ConfigError("quantization_config", "isn't supported. Use the model's unquantised weights, or NF4 ones.")
    try:
        config = config_from(transformers.CONFIG_MAPPING[kind], settings)
    except Exception as error:  # each family checks its keys in its own way
        named = [key for key in {**overrides, **settings} if re.search(rf"\b{re.escape(key)}\b", str(error))]
        raise ConfigError(next(iter(named), "model_type"), f"transformers refuses it: {summary(error)}") from None
    _check_known(config, base, overrides)
    return config


def config_from(kind: Any, settings: Mapping[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes that as an object."""

    def decoded(entries: dict[str, Any]) -> Any:
        return float(entries["__float__"]) if list(entries) == ["__float__"] else entries

    return kind.from_dict(json.loads(json.dumps(settings), object_hook=decoded))


def config_settings(model: Any) -> dict[str, Any]:
    """The config.json that `save_pretrained` would write."""
    own = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers."))
    settings = json.loads(model.config.to_json_string()) | {"architectures": [own.__name__]}
    return {key: value for key, value in settings.items() if key not in ("transformers_version", "auto_map", "dtype")}


def empty_model(config: Any) -> Any:
    """Its parameters are on the meta device, and its buffers are real. One that also sees images is built whole."""
    from accelerate import init_empty_weights

    classes = _classes(type(config))
    named = [kind for kind in classes if kind.__name__ in (config.architectures or ())]
    try:
        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # some buffers are random
            model = [*named, classes[-1]][0]._from_config(config, dtype=torch.float32, attn_implementation="eager")
    except Exception as error:
        raise ConfigError("model_type", f"transformers can't build this model: {summary(error)}") from None
    model.tie_weights()
    return model


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers. A tied one goes by its first name."""
    tensors = {name: each for name, each in model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}
    first = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: tensor for name, tensor in tensors.items() if first[id(tensor)] == name}


def with_tensors(model: nn.Module, make: Callable[[str, Tensor], Tensor]) -> Any:
    """A copy of the model, with `make(name, tensor)` in place of each stored tensor. Its own aren't copied."""
    replacements: dict[int, Any] = {}
    for name, tensor in stored_tensors(model).items():
        made = make(name, tensor)
        replacements[id(tensor)] = nn.Parameter(made, False) if isinstance(tensor, nn.Parameter) else made
    return copy.deepcopy(model, replacements)


def on_device(model: Any, device: torch.device, dtype: torch.dtype, read: Callable[[str], Tensor | None]) -> Any:
    """A copy to compute with. Where `read` gives no tensor, one zero stands for all of its values."""
    precise = getattr(model, "_keep_in_fp32_modules_strict", None) or ()

    def kind_of(name: str, tensor: Tensor) -> torch.dtype:
        # Frequencies are too fine for bf16, and the family says which of its other tensors are.
        stays = "inv_freq" in name or any(re.search(pattern, name) for pattern in precise)
        return tensor.dtype if not tensor.is_floating_point() else torch.float32 if stays else dtype

    def make(name: str, tensor: Tensor) -> Tensor:
        if (value := read(name)) is not None:
            return value.to(device, kind_of(name, tensor))
        return torch.zeros((), dtype=kind_of(name, tensor), device=device).expand(tensor.shape)

    made = with_tensors(model, make)
    for prefix, module in made.named_modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = buffer.to(device, kind_of(f"{prefix}.{name}", buffer))
    return made


def _classes(config_class: type) -> list[Any]:
    """Its model for text, and the one that also sees images, as far as it has them."""
    import transformers

    mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return [mapping[config_class] for mapping in mappings if config_class in mapping]


def _merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The parts of a model, such as `text_config`, are overridden key by key."""
    merged = {key: copy.deepcopy(value) for key, value in laid_over(base, overrides).items() if key not in _KERNEL_KEYS}
    for key, value in merged.items():
        if isinstance(value, dict) and key.endswith("_config") and isinstance(overrides.get(key, {}), dict):
            merged[key] = _merged(base.get(key) or {}, overrides.get(key, {}))
    if "rope_theta" in overrides and "rope_theta" in (merged.get("rope_parameters") or {}):
        merged["rope_parameters"]["rope_theta"] = overrides["rope_theta"]
    if overrides.get("rope_parameters") and "rope_scaling" not in overrides:
        merged.pop("rope_scaling", None)  # the older spelling would win
    return merged


def _check_known(config: Any, base: Mapping[str, Any], overrides: Mapping[str, Any], prefix: str = "") -> None:
    """transformers keeps any key that it is given, and a misspelt one would do nothing."""
    kinds = [kind for kind in type(config).__mro__ if hasattr(kind, "model_type")]
    source = "".join(inspect.getsource(kind) for kind in kinds if kind.__module__.startswith("transformers.models"))
    known = {*inspect.signature(type(config)).parameters, *config.attribute_map, *base, *BOOKKEEPING_KEYS}
    known |= {"model_type", "pad_token_id", "tie_word_embeddings", "head_dim"}
    known |= set(ROPE_KEYS) if hasattr(config, "rope_parameters") else set()
    for key, value in overrides.items():
        if key in config.sub_configs and isinstance(value, dict):
            _check_known(getattr(config, key), base.get(key) or {}, value, f"{prefix}{key}.")
        elif key in _KERNEL_KEYS or (key not in known and not re.search(rf"[\"'.]{re.escape(key)}\b", source)):
            raise ConfigError(prefix + key, f"isn't a setting of a {config.model_type} model.{suggestion(key, known)}")
