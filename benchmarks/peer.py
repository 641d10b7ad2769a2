"""The peer: transformers under autocast, with each layer and the loss compiled, and torch's fused AdamW.

It takes a Broadloom config, and trains on the same rows with the same settings. Its weights, gradients and moments are
in fp32 as ours are, but under LoRA its frozen weights are in bf16.
"""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from benchmarks.cases import Figures
from benchmarks.runs import summary
from broadloom.config import Config
from broadloom.data import IGNORED, Rows, RowSet, prepare_data
from broadloom.text import load_tokenizer
from broadloom.training.learning_rate import learning_rate

FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def padding_free(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **given: Any
) -> tuple[Tensor, None]:
    """What `flash_attention_2` does with packed rows, through the copy of FlashAttention-2 inside torch."""
    bounds, longest = given["cu_seq_lens_q"], given["max_length_q"]
    flat = (x.transpose(1, 2).flatten(0, 1).bfloat16() for x in (query, key, value))
    window = (given.get("sliding_window") or 0) - 1, 0
    mixed = varlen_attn(*flat, bounds, bounds, longest, longest, scale=given["scaling"], window_size=window)
    return mixed.unflatten(0, (len(query), -1)), None


AttentionInterface.register("padding_free", padding_free)


def head_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1).float(), labels.flatten(), reduction="sum")


class Peer:
    def __init__(self, config: Config, attention: str) -> None:
        self.config, self.attention = config, attention
        self.device = torch.device(config.training.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.model, self.head_loss = self._model(), head_loss
        if self.device.type == "cuda":
            self.head_loss = torch.compile(head_loss, dynamic=False)
            for layer in self.model.model.layers:
                layer.compile(dynamic=False)
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        groups = [
            {"params": [w for w in self.trained if w.ndim > 1], "weight_decay": config.optimizer.weight_decay},
            {"params": [w for w in self.trained if w.ndim < 2], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=config.optimizer.betas, eps=config.optimizer.eps, fused=True)

    def step(self, rows: Rows, lr: float) -> Tensor:
        targets, total = int((rows.labels != IGNORED).sum()), torch.zeros((), device=self.device)
        for loss in self._losses(rows):
            (loss / targets).backward()
            total += loss.detach() / targets
        torch.nn.utils.clip_grad_norm_(self.trained, self.config.optimizer.clip)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total

    @torch.compiler.set_stance("force_eager")
    @torch.no_grad()
    def evaluate(self, row_set: RowSet) -> float:
        rows = row_set.read(0, row_set.length)
        return sum(loss.item() for loss in self._losses(rows)) / int((rows.labels != IGNORED).sum())

    def _model(self) -> Any:
        settings = self.config.model
        # A mixture has all its state in bf16, which flatters it.
        narrow = settings.lora or "num_experts" in settings.architecture
        options = {"attn_implementation": self.attention, "dtype": torch.bfloat16 if narrow else torch.float32}
        if settings.pretrained:
            model = AutoModelForCausalLM.from_pretrained(settings.pretrained, **options).to(self.device)
        else:
            with self.device:
                model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings.architecture), **options)
        if settings.lora:
            import peft

            lora = peft.LoraConfig(r=settings.lora.rank, lora_alpha=settings.lora.alpha, target_modules="all-linear")
            model = peft.get_peft_model(model, lora).get_base_model()
        return model.train()

    def _losses(self, rows: Rows) -> Iterator[Tensor]:
        """Each micro-batch's summed loss."""
        size = self.config.training.micro_batch_size
        for top in range(0, len(rows.tokens), size):
            tokens, labels, positions = (x[top : top + size] for x in (rows.tokens, rows.labels, rows.positions))
            mixed = torch.autocast("cuda", torch.bfloat16, enabled=self.device.type == "cuda")
            with mixed, sdpa_kernel(FASTEST_FIRST, set_priority=True):
                output = self.model.model(self._move(tokens), use_cache=False, **self._packing(positions))
                loss = self.head_loss(output.last_hidden_state, self.model.lm_head.weight, self._move(labels))
            yield loss

    def _packing(self, positions: np.ndarray) -> dict[str, Any]:
        starts = np.flatnonzero(positions == 0)
        if self.attention != "padding_free":
            return {} if len(starts) == len(positions) else {"position_ids": self._move(positions)}
        # Empty documents round the number of bounds up, so that the layers aren't compiled again for each count.
        bounds = np.pad(starts, (0, 64 - len(starts) % 64), constant_values=positions.size).astype(np.int32)
        longest = positions.shape[1]
        return {"position_ids": self._move(positions), "cu_seq_lens_q": self._move(bounds), "max_length_q": longest}

    def _move(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor


def train(config: Config, attention: str) -> Figures:
    data, peer = prepare_data(config, load_tokenizer(config.model)), Peer(config, attention)
    steps, size, log = config.training.steps, config.training.batch_size, []
    rows = data.train.read(0, size)
    for step in range(1, steps + 1):
        start, tokens = time.perf_counter(), int(rows.document_lengths().sum())
        loss = peer.step(rows, learning_rate(config.optimizer, step, steps))
        rows = data.train.read(step * size, (step + 1) * size)  # while the device works
        log.append({"loss": loss.item(), "tokens_per_s": tokens / (time.perf_counter() - start)})
        log[-1] |= {"memory_allocated": torch.cuda.max_memory_allocated()}
        log[-1] |= {"memory_reserved": torch.cuda.max_memory_reserved()}
    for held_out in data.validation.values():
        log[-1]["validation_loss"] = peer.evaluate(held_out)
    return summary(log)
