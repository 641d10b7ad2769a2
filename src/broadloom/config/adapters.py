"""A peft adapter's folder, as settings of ours. What it holds decides where the adapters are, whatever chose them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from broadloom.config.hub import ADAPTER, ADAPTER_CONFIG, ADAPTER_WEIGHTS, EXPORT, is_adapter_folder, model_folder
from broadloom.config.jsonfile import first_problem, read_json
from broadloom.config.schema import LoraConfig, ModelConfig
from broadloom.errors import BroadloomError, ConfigError

# Keys of adapter_config.json that we follow, or that no longer matter once the adapter exists. Any other must be off.
_UNDERSTOOD = {
    *("peft_type", "base_model_name_or_path", "r", "lora_alpha", "lora_dropout", "use_rslora", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "task_type"),
    *("inference_mode", "auto_mapping", "peft_version", "revision", "ensure_weight_tying", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "init_lora_weights", "target_parameters"),
}
_LEAVE_THE_BASE_ALONE = (True, False, None, "gaussian", "eva", "orthogonal")
_LOW_RANK = re.compile(r".*?\.(?P<layer>\d+)\.(?P<target>.+)\.lora_[AB]\.weight")
# peft wraps the experts' module once for each stack of matrices, the gates innermost.
STACKS = {"gate_up_proj": ".experts.base_layer.lora_", "down_proj": ".experts.lora_"}
_WRAPPERS = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save)(?=\.weight$)")


@dataclass(frozen=True)
class PeftAdapter:
    folder: Path
    base: str | None
    lora: LoraConfig
    keys: dict[str, str]  # of its file, by our names
    vocab_size: int | None  # if it holds a whole embedding or head
    unties: bool  # it trains whole modules, each on its own

    def require_base(self) -> str:
        """A relative path counts from the working folder, as in peft."""
        remedy = f"Name it as base_model_name_or_path in {self.folder / ADAPTER_CONFIG}."
        if not self.base:
            raise BroadloomError(f"The adapter in {self.folder} doesn't say what its base model is. {remedy}")
        try:
            folder = model_folder(self.base)
        except BroadloomError as error:
            raise BroadloomError(f"The base model of {self.folder} can't be found. {error} {remedy}") from None
        if is_adapter_folder(folder):
            raise BroadloomError(f"The base model of {self.folder} is an adapter too. Export that whole. {remedy}")
        return self.base


def is_low_rank(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def is_stack(name: str) -> bool:
    """Whether it is one of our low-rank weights that has a matrix for each expert."""
    return any(f".experts.{stack}.lora_" in name for stack in STACKS)


def read_adapter(name: str | Path) -> PeftAdapter:
    """From its folder or hub name, or from a run or an export that has one."""
    inside = (Path(name).expanduser() / place for place in (ADAPTER, f"{EXPORT}/{ADAPTER}"))
    folder = next(filter(is_adapter_folder, inside), None) or model_folder(name)
    if not (folder / ADAPTER_CONFIG).is_file():
        raise BroadloomError(f"{name} has no {ADAPTER_CONFIG}, so it isn't a peft adapter.")
    settings, shapes = read_json(folder / ADAPTER_CONFIG), _shapes(folder)
    _refuse_features(folder / ADAPTER_CONFIG, settings)
    keys = {_own_name(key): key for key in shapes}
    if stray := next((own for own in keys if "lora_" in own and not _LOW_RANK.fullmatch(own)), None):
        raise BroadloomError(f"{folder} holds {stray}, but only the linear layers of blocks can have adapters here.")
    places = [match for own in keys if (match := _LOW_RANK.fullmatch(own))]
    if not places:
        raise BroadloomError(f"{folder / ADAPTER_WEIGHTS} holds no lora_A or lora_B weights. Save the adapter again.")
    try:
        lora = LoraConfig(
            rank=settings.get("r", 8),
            alpha=settings.get("lora_alpha", 8),
            rslora=settings.get("use_rslora") or False,
            dropout=settings.get("lora_dropout") or 0.0,
            targets=tuple(sorted({"experts" if is_stack(place[0]) else place["target"] for place in places})),
            layers=tuple(sorted({int(place["layer"]) for place in places})),
            train_embeddings=bool(settings.get("modules_to_save")),
        )
    except ValidationError as errors:
        raise BroadloomError(f"{folder / ADAPTER_CONFIG} has a wrong {first_problem(errors)}.") from None
    tables = (shapes[key][0] for own, key in keys.items() if not is_low_rank(own) and len(shapes[key]) == 2)
    base = settings.get("base_model_name_or_path")
    unties = lora.train_embeddings and not settings.get("ensure_weight_tying")
    return PeftAdapter(folder, base if isinstance(base, str) else None, lora, keys, max(tables, default=None), unties)


def with_adapter(model: ModelConfig) -> ModelConfig:
    """Fill in what follows from `model.adapter`. A run folder's own config has it all, and needs no look at it."""
    if model.adapter is None or (model.lora and model.lora.model_fields_set == set(LoraConfig.model_fields)):
        return model
    try:
        adapter = read_adapter(model.adapter)
        base = model.pretrained or adapter.require_base()
    except BroadloomError as error:
        raise ConfigError("model.adapter", str(error)) from None
    given = model.lora.model_dump(exclude_unset=True) if model.lora else {}
    lora = LoraConfig(**adapter.lora.model_dump() | given)
    check_agreement(adapter, lora)
    has_tokenizer = (adapter.folder / "tokenizer.json").is_file()
    changes = {
        "pretrained": base,
        "lora": lora,
        "tokenizer": model.tokenizer or (str(adapter.folder) if has_tokenizer else None),
        "architecture": ({"vocab_size": adapter.vocab_size} if adapter.vocab_size else {}) | model.architecture,
    }
    return model.model_copy(update=changes)


def check_agreement(adapter: PeftAdapter, lora: LoraConfig) -> None:
    for key in ("rank", "alpha", "rslora"):
        if getattr(lora, key) != (own := getattr(adapter.lora, key)):
            raise ConfigError(f"model.lora.{key}", f"the adapter in {adapter.folder} has {own}. Remove this key.")


def _own_name(key: str) -> str:
    for stack, wrapped in STACKS.items():
        key = key.replace(wrapped, f".experts.{stack}.lora_")
    return _WRAPPERS.sub("", key)


def _shapes(folder: Path) -> dict[str, list[int]]:
    try:
        with safe_open(folder / ADAPTER_WEIGHTS, framework="numpy") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError):
        raise BroadloomError(
            f"{folder} has no whole {ADAPTER_WEIGHTS}. Fetch it again. A .bin file can run code, so it is never read: "
            "if you trust it, load it in peft and write it again with save_pretrained."
        ) from None


def _refuse_features(path: Path, settings: dict[str, Any]) -> None:
    used = {key: value for key, value in settings.items() if key not in _UNDERSTOOD and value and value != "none"}
    targets = settings.get("target_parameters") or []
    if targets and (not isinstance(targets, list) or {str(x).rpartition("experts.")[2] for x in targets} != {*STACKS}):
        used["target_parameters"] = targets
    if settings.get("peft_type") != "LORA":
        used = {"peft_type": settings.get("peft_type")}
    elif settings.get("init_lora_weights") not in _LEAVE_THE_BASE_ALONE:
        used["init_lora_weights"] = settings["init_lora_weights"]
    for key, value in used.items():
        raise BroadloomError(
            f"{path}: {key} is {value!r:.80}, which isn't supported. "
            "Merge the adapter with peft's merge_and_unload, and use the model that this gives."
        )
