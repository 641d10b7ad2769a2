"""One step of attention over a KV cache, in plain torch. `decode_kernels` holds its namesake in Triton."""

from dataclasses import dataclass

import torch
from torch import Tensor

from broadloom.attention.cache_slots import Slots


@dataclass(frozen=True)
class Store:
    slots: Slots
    keys: Tensor  # [batch, slots, block, dim]
    values: Tensor
    owners: Tensor  # int32 [batch, slots]: the block that each slot holds, or -1
    lengths: Tensor  # int32 [batch]
    max_tokens: int


def decode(store: Store, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Store each row's new k and v, attend from its q, and count the token."""
    slots, position = store.slots, store.lengths.long()
    block = position // slots.block
    homes = slots.slot[:, block].T
    rows, heads = (homes >= 0).nonzero().T
    homes, offsets = homes[rows, heads], position[rows] % slots.block
    store.keys[rows, homes, offsets], store.values[rows, homes, offsets] = k[rows, heads], v[rows, heads]
    store.owners[rows, homes] = block[rows].int()
    store.lengths.add_(1)

    width = max(1, int(slots.used[:, block].max()))
    precise = torch.promote_types(q.dtype, torch.float32)
    keys, values = (_by_head(x, slots, width).flatten(2, 3).to(precise) for x in (store.keys, store.values))
    hidden = ~_visible(store, position, width).flatten(2)[:, :, None]
    scores = q.unflatten(1, (k.shape[1], -1)).to(precise) @ keys.mT * scale
    weights = scores.masked_fill_(hidden, -torch.inf).softmax(dim=-1).masked_fill_(hidden, 0)  # no keys give zeros
    return (weights @ values).flatten(1, 2).to(q.dtype)


def _by_head(stored: Tensor, slots: Slots, width: int) -> Tensor:
    """[batch, slots, ...] as [batch, kv heads, width, ...]. A head with fewer slots runs on into its neighbour's."""
    if min(slots.counts) == max(slots.counts) > 0:
        return stored.unflatten(1, (len(slots.counts), -1))[:, :, :width]
    index = slots.first[:, None] + torch.arange(width, device=stored.device)
    return stored[:, index.clamp(max=stored.shape[1] - 1)]


def _visible(store: Store, position: Tensor, width: int) -> Tensor:
    """Bool [batch, kv heads, width, block]."""
    slots, device = store.slots, position.device
    block, heads = position // slots.block, torch.arange(len(slots.counts), device=device)[:, None]
    owner = _by_head(store.owners, slots, width)
    read = (owner >= 0) & (torch.arange(width, device=device) < slots.used[:, block].T[:, :, None])
    read &= slots.last_reader[heads, owner] >= block[:, None, None]
    if slots.mask is not None:
        read &= slots.mask[heads, block[:, None, None], owner]
    age = position[:, None, None, None] - (owner[..., None] * slots.block + torch.arange(slots.block, device=device))
    return read[..., None] & (age >= 0) & (age < (slots.window or store.max_tokens))
