"""A plain PyTorch loop that learns its own source, byte by byte. Each marked line is all that sharding changes.

torchrun --nproc-per-node 2 examples/shard/train.py
"""

import os
from pathlib import Path

import torch
from torch import nn

import broadloom

WIDTH, LENGTH, ROWS, STEPS = 64, 32, 8, 40


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(4))
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens) + self.positions
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1)
        for layer in self.layers:
            x = layer(x, future, is_causal=True)
        return self.head(x)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rank = int(os.environ.get("RANK", "0"))
    torch.manual_seed(rank)  # each rank draws its own rows
    rows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH + 1, 1)

    model = broadloom.shard(Model(), device=device)  # was: Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(1, STEPS + 1):
        batch = rows[torch.randint(len(rows), (ROWS,))].to(device)
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        broadloom.clip_grad_norm_(model, 1.0)  # was: nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    state = broadloom.full_state_dict(model)  # was: model.state_dict()
    if rank == 0:
        print(Model().load_state_dict(state))


if __name__ == "__main__":
    main()
