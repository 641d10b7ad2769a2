"""Trains a Llama whose feed-forward parts are a module of your own."""

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import broadloom


class SquaredReLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.up(x).relu().square())


torch.manual_seed(0)  # every rank, and every restart, must build the same model
model = LlamaForCausalLM(LlamaConfig(vocab_size=259, hidden_size=64, num_hidden_layers=2, num_attention_heads=2))
for layer in model.model.layers:
    layer.mlp = SquaredReLU(64)

config = {
    "output": "runs/own-model",
    "data": {"train": __file__, "sequence_length": 64},
    "training": {"steps": 10, "batch_size": 2},
    "optimizer": {"lr": 3e-3},
}
result = broadloom.train(config, model=model)
