"""transformers' `Trainer` for a sharded model."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from broadloom.dropin.api import shard
from broadloom.dropin.optimizers import clip_grad_norm_
from broadloom.dropin.runtime import ATTRIBUTE, Runtime
from broadloom.dropin.state.dicts import full_state_dict
from broadloom.dropin.state.files import WeightFiles
from broadloom.dropin.state.manifest import FILE_NAME
from broadloom.dropin.state.saving import load_sharded, save_sharded
from broadloom.errors import BroadloomError

try:
    from transformers import Trainer
except ImportError as error:
    raise BroadloomError("ShardedTrainer needs transformers: pip install 'broadloom[transformers]'.") from error

_CONFLICTS: tuple[str, ...] = ("fp16", "fp16_full_eval", "bf16_full_eval", "fsdp", "deepspeed", "save_on_each_node")
# These options of TRL read `parameters()` as whole weights, or generate on each rank at its own pace.
_CONFLICTS += ("sync_ref_model", "use_vllm", "use_transformers_paged", "use_transformers_continuous_batching")
_OPTIMIZER_FOLDER = "optimizer"


class ShardedTrainer(Trainer):
    """Takes `Trainer`'s arguments, and shards the model unless it is sharded already. `shard` holds options for that.

    It uses no DDP, clips by the norm over all ranks, saves whole weights, and resumes on any number of ranks. To shard
    another trainer, put this first among the bases: `class Mine(ShardedTrainer, SFTTrainer)`.
    """

    model: nn.Module

    def __init__(self, *args: Any, shard: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self._shard_options = shard or {}
        super().__init__(*args, **kwargs)
        if shard and hasattr(self.model, ATTRIBUTE):
            raise BroadloomError("The model is sharded already, so shard= would have no effect. Leave out one of them.")
        self._wrap_model(self.model)

    def create_accelerator_and_postprocess(self) -> None:
        for option in _CONFLICTS:
            if getattr(self.args, option, None):
                raise BroadloomError(f"ShardedTrainer doesn't work with {option}. Remove it from TrainingArguments.")
        if self.args.n_gpu > 1:
            raise BroadloomError("ShardedTrainer needs a process for each GPU. Start the script with torchrun.")
        super().create_accelerator_and_postprocess()
        self.accelerator.prepare_model = partial(_prepare_model, self.accelerator.prepare_model)
        self.accelerator.clip_grad_norm_ = lambda parameters, *limits: clip_grad_norm_(self.model, *limits)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only the shards go to the device, when they are made, unless TRL runs the model before that."""
        if getattr(self.args, "precompute_ref_log_probs", False) and not hasattr(model, ATTRIBUTE):
            super()._move_model_to_device(model, device)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        if not hasattr(model, ATTRIBUTE):
            defaults: dict[str, Any] = {"device": self.args.device, "dtype": torch.bfloat16 if self.args.bf16 else None}
            shard(model, **defaults | self._shard_options)
        embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        entries = Runtime.of(model).entries
        self._multiplied_weights = sum(
            entry.shape.numel() for entry in entries if id(entry.parameter) not in embeddings
        )
        return model

    def floating_point_ops(self, inputs: Any) -> int:
        name = getattr(self.model, "main_input_name", "input_ids")
        tokens = inputs.get(name) if isinstance(inputs, Mapping) else None  # GRPO's are a list of prompts
        return 0 if tokens is None else 6 * tokens.numel() * self._multiplied_weights

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._whole = full_state_dict(self.model, frozen=not hasattr(self.model, "peft_config"))
        try:
            super().save_model(output_dir, _internal_call)
        finally:
            self._whole = {}

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        # transformers decides by the shape of a parameter whether to transpose it in the files.
        shapes = Runtime.of(self.model).conversion.shapes
        vars(self.model)["get_parameter"] = lambda name: torch.empty(shapes[name], device="meta")
        try:
            super()._save(output_dir, self._whole if state_dict is None else state_dict)
        finally:
            del vars(self.model)["get_parameter"]

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        runtime = Runtime.of(self._wrap_model(self.model))
        if hasattr(self.model, "peft_config"):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:  # Trainer's own loading knows nothing of tensors that have other names or shapes in the files
            WeightFiles(Path(resume_from_checkpoint), runtime.conversion).load(self.model, runtime.entries)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder = Path(output_dir, _OPTIMIZER_FOLDER)
        save_sharded(folder, self.model, self.optimizer, self.lr_scheduler.state_dict(), weights=False)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint, _OPTIMIZER_FOLDER)
        if not (folder / FILE_NAME).exists():
            raise BroadloomError(
                f"{checkpoint} has no optimizer state from ShardedTrainer, so training can't go on from it. "
                "To start anew from its weights, load them with from_pretrained."
            )
        self.lr_scheduler.load_state_dict(load_sharded(folder, self.model, self.optimizer, weights=False))


def _prepare_model(prepare: Callable[..., nn.Module], model: nn.Module, **options: Any) -> nn.Module:
    """For accelerate, "evaluation" means autocast and compilation without DDP. A reference model is left to it."""
    if hasattr(model, ATTRIBUTE):
        options = {"device_placement": False, "evaluation_mode": True}
    return prepare(model, **options)
