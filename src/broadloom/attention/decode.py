"""Writing to a paged KV cache and attending over it, in plain torch. `decode_kernels` holds the same in Triton."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from broadloom.attention.cache_slots import Slots


@dataclass(frozen=True)
class Table:
    slots: Slots
    pages: Tensor  # int32 [rows, slots]
    owners: Tensor | None  # int32 [rows, slots]: the block that a slot holds, or -1. None if every slot is read


class Tokens(NamedTuple):
    """Where new tokens belong. Each field has an integer for each token."""

    rows: Tensor
    positions: Tensor
    ends: Tensor  # the position of the last token that its row is given with it


def store(table: Table, pool: Tensor, k: Tensor, v: Tensor, tokens: Tokens) -> None:
    """`pool` is [keys and values, pages, block, dim], and k and v are [tokens, kv heads, dim]."""
    _write(pool, k, v, *_claim(table, tokens))


def splits(pool: Tensor, longest: int, total: int) -> int:
    return 1


class Step:
    """Stores one new k and v for each row, and attends from its q. The layers share what is worked out here."""

    def __init__(self, table: Table, rows: Tensor, positions: Tensor, splits: int) -> None:
        self._new = _claim(table, Tokens(rows, positions, positions))
        places, visible = _past(table, rows.long(), positions.long())
        # A hidden token is still multiplied, by zero, so a visible one stands in for what may be another row's NaN.
        self._places = places.where(visible, places.gather(2, visible.byte().argmax(dim=2, keepdim=True))).flatten()
        self._visible = visible[:, :, None]
        self._blind = ~self._visible.any(dim=3, keepdim=True)

    def __call__(
        self,
        pool: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        _write(pool, k, v, *self._new)
        keys, values = (x.index_select(0, self._places).unflatten(0, (*k.shape[:2], -1)) for x in pool.flatten(1, 2))
        q = q.unflatten(1, (k.shape[1], -1))
        if cap or sinks is not None:
            scores = q.float() @ keys.float().mT * scale
            scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(~self._visible, -torch.inf)
            normaliser = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                normaliser = normaliser.logaddexp(sinks.float().view(k.shape[1], -1, 1))
            output = (scores - normaliser).exp().to(q.dtype) @ values
        else:
            output = scaled_dot_product_attention(q, keys, values, self._visible, scale=scale)
        return output.masked_fill(self._blind, 0).flatten(1, 2)


def _claim(table: Table, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
    """The token, the head and the place in a pool of each key that will be read again."""
    slots, blocks = table.slots, tokens.positions // table.slots.block
    heads, kept = (slots.last_reader[:, blocks] >= tokens.ends // slots.block).nonzero().T
    homes = tokens.rows[kept], slots.slot[heads, blocks[kept]]
    if table.owners is not None:
        table.owners[homes] = blocks[kept].int()
    return kept, heads, table.pages[homes].long() * slots.block + tokens.positions[kept] % slots.block


def _write(pool: Tensor, k: Tensor, v: Tensor, tokens: Tensor, heads: Tensor, places: Tensor) -> None:
    for stored, new in zip(pool.flatten(1, 2), (k, v), strict=True):
        stored.index_copy_(0, places, new[tokens, heads])


def _past(table: Table, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """For each row's query and each KV head, places in a pool and whether it reads them: [rows, kv heads, tokens]."""
    slots, device = table.slots, rows.device
    block, heads = (positions // slots.block)[:, None, None], torch.arange(len(slots.counts), device=device)[:, None]
    used, offsets = slots.used[heads, block], torch.arange(slots.block, device=device)
    own = torch.arange(max(1, int(used.max())), device=device)
    homes = rows[:, None, None], (slots.first[:, None] + own).clamp(max=table.pages.shape[1] - 1)
    read = own < used
    if table.owners is None:  # all but the unwritten end of the newest block
        newest = homes[1] == slots.slot[heads, block]
        visible = read[..., None] & ~(newest[..., None] & (offsets > (positions % slots.block)[:, None, None, None]))
    else:
        owner = table.owners[homes]
        read &= (owner >= 0) & (slots.last_reader[heads, owner] >= block)
        if slots.mask is not None:
            read &= slots.mask[heads, block, owner]
        age = positions[:, None, None, None] - (owner[..., None] * slots.block + offsets)
        visible = read[..., None] & (age >= 0) & (age < (slots.window or torch.inf))
    return (table.pages[homes].long()[..., None] * slots.block + offsets).flatten(2), visible.flatten(2)
