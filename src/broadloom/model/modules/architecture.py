"""Declares the architecture of a transformers model, from what the probe saw of it."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from broadloom.config.schema import ModelConfig
from broadloom.errors import BroadloomError, ConfigError
from broadloom.model.layers.base import Scope
from broadloom.model.modules.attention import OURS, UnfitError
from broadloom.model.modules.probe import probe
from broadloom.model.modules.skeleton import (
    config_from,
    config_settings,
    empty_model,
    import_transformers,
    model_config,
    on_device,
    stored_tensors,
)
from broadloom.model.modules.units import build_units, compiles
from broadloom.model.modules.watcher import Findings, stage_tensors
from broadloom.model.sources.conversion import Conversion
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import SPARSE_TYPE, base_config, grown_vocabulary, located
from broadloom.spec.layers import Linear, Module
from broadloom.spec.parameters import Parameter, Role

_NO_LIMIT = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Modules:
    """What `Architecture.modules` holds."""

    model: Any  # has no weights, unless it is the user's own
    findings: Findings
    is_given: bool

    def build(self, scopes: list[Scope], device: torch.device, dtype: torch.dtype) -> list[Any]:
        return build_units(self.model, self.findings.anatomy, scopes, device, dtype)

    def load(self, read: Callable[[str], Tensor | None], device: torch.device, dtype: torch.dtype) -> Any:
        """The whole model, as transformers runs it."""
        model, attention = on_device(self.model, device, dtype, read), self.findings.anatomy.attention
        model.config._attn_implementation = "sdpa" if attention != "eager" and model._supports_sdpa else "eager"
        return model.eval()

    def spelt_out(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """A config.json of this family, with the defaults that this version of transformers fills in."""
        return json.loads(config_from(type(self.model.config), config).to_json_string(use_diff=False))

    def stored_type(self, name: str) -> torch.dtype:
        return self.model.state_dict()[name].dtype

    def conversion(self) -> Conversion:
        return Conversion(self.model)

    def describe(self, device: torch.device) -> str:
        anatomy, reason = self.findings.anatomy, self.findings.slow_because
        attention = "our attention" if anatomy.attention == OURS else f"their {anatomy.attention} attention"
        parts = ["transformers' layers", *["compiled"] * compiles(anatomy, device), f"with {attention}"]
        parts += ["and dropout"] * anatomy.random
        return ", ".join([*parts, "on packed documents" if anatomy.packed else f"a document at a time, as {reason}"])


def open_modules(settings: ModelConfig, vocabulary: int | None) -> Architecture:
    path, base = base_config(settings, vocabulary)
    _refuse_sparse(settings.sparse_attention or base.get("model_type") == SPARSE_TYPE)
    if path is None and "text_config" in settings.architecture:
        base = {"text_config": {"vocab_size": vocabulary}} if vocabulary else {}
    with located(path, settings.architecture):
        config = model_config({key: value for key, value in base.items() if value is not None}, settings.architecture)
    text = config.get_text_config()
    if (rows := getattr(text, "vocab_size", None)) and (grown := grown_vocabulary(rows, settings, vocabulary)) > rows:
        text.vocab_size = grown
    with located(path, settings.architecture):
        architecture = declare(empty_model(config), is_given=False)
    return replace(architecture, source={key: base[key] for key in base.keys() & {"quantization_config"}})


def open_given(model: Any, settings: ModelConfig, vocabulary: int | None) -> Architecture:
    transformers = import_transformers("model= takes a model of transformers.")
    if not isinstance(model, transformers.PreTrainedModel):
        hint = " For LoRA, give its base model, and model.lora in the config." if hasattr(model, "peft_config") else ""
        raise BroadloomError(f"model= takes a causal model of transformers, not a {type(model).__name__}.{hint}")
    if settings.implementation == "native":
        raise ConfigError(
            "model.implementation", "model= runs its own modules, so it can't be native. Remove this key."
        )
    if getattr(model.config, "quantization_config", None):
        raise BroadloomError("model= is quantised. Load it with its unquantised weights.")
    _refuse_sparse(settings.sparse_attention or getattr(model.config, "sparse_attention", None))
    try:
        architecture = declare(model, is_given=True)
    except ConfigError as error:
        raise BroadloomError(f"model=: {error.problem if error.key == 'model_type' else error}") from error
    if architecture.vocab_size < (vocabulary or 0):
        raise BroadloomError(
            f"The tokenizer has {vocabulary:,} tokens, but model= has {architecture.vocab_size:,}. Name its tokenizer "
            f"as model.pretrained or model.tokenizer, or call model.resize_token_embeddings({vocabulary})."
        )
    return architecture


def _refuse_sparse(wanted: object) -> None:
    if wanted:
        raise ConfigError("model.sparse_attention", "needs native layers, and this model runs on transformers' own.")


def declare(model: Any, is_given: bool) -> Architecture:
    config, text = model.config, model.config.get_text_config()
    if getattr(text, "output_router_logits", False):
        problem = "asks for a balancing loss, which transformers' layers don't get here. Set it to false."
        raise ConfigError("output_router_logits", problem)
    try:
        findings = probe(model)
    except UnfitError as error:
        raise ConfigError("model_type", f"this {config.model_type} model can't be trained here: {error}.") from error
    anatomy, tensors = findings.anatomy, stored_tensors(model)
    names = {id(tensor): name for name, tensor in tensors.items()}
    head = model.get_submodule(anatomy.head)
    declaring = _Declaring(model, findings, tensors)
    first = declaring.end(0, [names[id(model.get_parameter(findings.table))]])
    last = declaring.end(len(anatomy.layers) + 1, [names[id(p)] for p in (head.weight, head.bias) if p is not None])
    # What blocks of one kind keep differs a little with the experts that were picked.
    blocks = [declaring.block(index) for index in range(len(anatomy.layers))]
    alike = {replace(block, kept=0): block for block in blocks}
    positions = getattr(text, "max_position_embeddings", None) or _NO_LIMIT
    return Architecture(
        model_type=config.model_type,
        embedding=replace(first, hands_on_more=findings.hands_on_more),
        blocks=tuple(alike[replace(block, kept=0)] for block in blocks),
        head=replace(last, tensors=(replace(last.tensors[0], multiplied=1), *last.tensors[1:]), scores=True),
        block_names=anatomy.layers,
        vocab_size=min(first.tensors[0].shape[0], head.out_features),
        hidden_size=findings.width,
        max_positions=positions if positions > 0 else _NO_LIMIT,
        context_length=positions if positions > 0 else _NO_LIMIT,
        head_name=anatomy.head,
        settings=config_settings(model),
        modules=Modules(model, findings, is_given),
    )


@dataclass(frozen=True)
class _Declaring:
    model: Any
    findings: Findings
    tensors: dict[str, Tensor]

    def end(self, stage: int, own: list[str]) -> Module:
        """`own` is its table, and then whatever else it needs that it wasn't seen to read."""
        read = [name for name in stage_tensors(self.findings, stage, self.tensors) if name not in own]
        table, *others = (
            self._parameter(name, learns=name in self.findings.learning or name in own) for name in own + read
        )
        table = replace(table, role="embedding", split="vocabulary", multiplied=0)
        return Module((table, *others), kept=round(self.findings.kept[stage]))

    def block(self, index: int) -> Module:
        prefix, findings = f"{self.findings.anatomy.layers[index]}.", self.findings
        names = stage_tensors(findings, index + 1, self.tensors)
        # An expert that none of the probe's few tokens picked is like those that were picked.
        learning = {_pattern(name) for name in names if name in findings.learning}
        called = {_pattern(name): flag for name, flag in findings.linears.items() if name.startswith(prefix)}
        parameters = [self._parameter(name, _pattern(name) in learning, prefix) for name in names]
        linears = []
        for parameter in parameters:
            layer, _, last = parameter.name.rpartition(".")
            if last == "weight" and (transposed := called.get(_pattern(prefix + layer))) is not None:
                outputs, inputs = parameter.shape[::-1] if transposed else parameter.shape
                linears.append(Linear(layer, outputs, inputs, transposed=transposed))
        return Module(tuple(parameters), tuple(linears), round(findings.kept[index + 1]), **self._attention(prefix))

    def _attention(self, prefix: str) -> dict[str, Any]:
        """Only the estimates rest on this."""
        text, layer = self.model.config.get_text_config(), self.model.get_submodule(prefix[:-1])
        mixers = [module for module in layer.modules() if re.search("(?<!Linear)Attention$", type(module).__name__)]
        heads = getattr(text, "num_attention_heads", 0)
        if not mixers or not isinstance(heads, int) or not heads:
            return {}
        window, size = (getattr(mixers[-1], key, None) for key in ("sliding_window", "head_dim"))
        return {
            "attention_width": heads * size if isinstance(size, int) else self.findings.width,
            "window": window if isinstance(window, int) else None,
            "score_heads": heads * (self.findings.anatomy.attention == "eager"),
        }

    def _parameter(self, name: str, learns: bool, prefix: str = "") -> Parameter:
        tensor, holder = self.tensors[name], self.model.get_submodule(name.rpartition(".")[0])
        shape, role = tuple(tensor.shape), _role(name, tensor, holder)
        chosen = getattr(self.model.config.get_text_config(), "num_experts_per_tok", None)
        is_stack = len(shape) == 3 and isinstance(chosen, int) and "expert" in name
        return Parameter(
            name.removeprefix(prefix),
            shape,
            role,
            multiplied=0 if role != "matrix" else min(1, chosen / shape[0]) if chosen and is_stack else 1,
            frozen=role == "buffer" or not learns or not tensor.requires_grad,
        )


def _role(name: str, tensor: Tensor, holder: nn.Module) -> Role:
    if not isinstance(tensor, nn.Parameter) or not tensor.is_floating_point():
        return "buffer"
    if tensor.ndim > 1:
        return "embedding" if isinstance(holder, nn.Embedding) else "matrix"
    return "bias" if name.endswith("bias") else "norm"


def _pattern(name: str) -> str:
    return re.sub(r"(?<=[._])\d+(?=\.|$)", "#", name)
