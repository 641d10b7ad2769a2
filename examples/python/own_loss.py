"""Trains with label smoothing."""

import torch.nn.functional as F
from torch import Tensor

import broadloom


def smoothed(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, label_smoothing=0.1, reduction="none")


config = {
    "output": "runs/own-loss",
    "model": {
        "architecture": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    },
    "data": {"train": __file__, "sequence_length": 64},
    "training": {"steps": 10, "batch_size": 2},
    "optimizer": {"lr": 3e-3},
}
result = broadloom.train(config, objective=broadloom.token_objective(smoothed))
