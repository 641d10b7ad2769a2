"""A KV cache that holds only the keys that some later query will read."""

import torch
from torch import Tensor

from broadloom.attention.cache_pages import PagedCache
from broadloom.attention.cache_slots import shared_slots
from broadloom.attention.checks import check_tensors, checked_mask, checked_scale
from broadloom.attention.decode import Tokens
from broadloom.attention.patterns import Pattern, check_count
from broadloom.errors import BroadloomError


class KVCache:
    """One layer's keys and values for `batch` sequences of up to `max_tokens`, allocated once.

    `prefill` and `decode` take the q, k and v of new tokens, store what is needed, and return what `attention` would
    give for those tokens over the whole sequence. `lengths`, an int32 tensor, counts each row's tokens so far.
    """

    def __init__(
        self,
        pattern: Pattern | None = None,
        *,
        batch: int,
        max_tokens: int,
        kv_heads: int,
        head_dim: int,
        window: int | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        for name, count in {
            "batch": batch,
            "max_tokens": max_tokens,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
        }.items():
            check_count(f"KVCache: {name}", count, 1)
        checked_mask(pattern, window, torch.empty(1, max_tokens, kv_heads, 0), 0, None)
        self.pattern, self.window, self.max_tokens = pattern, window, max_tokens
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)
        device = self.lengths.device
        slots = shared_slots(pattern, window, kv_heads, max_tokens, device)
        self._paged = PagedCache(slots, layers=1, rows=batch, head_dim=head_dim, dtype=dtype)
        for row in range(batch):
            self._paged.extend(row, max_tokens)
        self._paged.commit()
        self._all_rows, self._splits = torch.arange(batch, device=device), self._paged.splits()

    @property
    def nbytes(self) -> int:
        """The bytes of this cache. Its tables, 12 bytes for each block and head, are shared with its like."""
        return self._paged.nbytes + self.lengths.nbytes

    @property
    def capturable(self) -> bool:
        """Whether `decode` runs the Triton kernels, and so can be captured in a CUDA graph."""
        return self._paged.capturable

    def reset(self, row: int | None = None) -> None:
        """Empty one row, or all, for a new sequence."""
        rows = slice(None) if row is None else self._rows(row, 1)
        self.lengths[rows].zero_()
        if (owners := self._paged.table.owners) is not None:
            owners[rows].fill_(-1)

    @torch.no_grad()
    def prefill(self, q: Tensor, k: Tensor, v: Tensor, *, row: int = 0, scale: float | None = None) -> Tensor:
        """Append [rows, tokens, heads, dim] to the rows from `row` on. Call it chunk by chunk for a long prompt."""
        self._check(q, k, v, packed=False)
        starts = self.lengths[self._rows(row, len(q))].tolist()
        if q.numel() == 0:
            return torch.empty_like(q)
        self._check_room(max(starts) + q.shape[1])
        scale = checked_scale(scale, q)
        outputs = [self._prefill_row(row + i, start, q[i], k[i], v[i], scale) for i, start in enumerate(starts)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @torch.no_grad()
    def decode(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None) -> Tensor:
        """Append one token, as [batch, heads, dim], to every row.

        A CUDA graph can't check for room: replayed on a full row, it overwrites that row's last token.
        """
        self._check(q, k, v, packed=True)
        if len(q) != len(self.lengths):
            raise BroadloomError(
                f"KVCache.decode takes one token for each of its {len(self.lengths)} rows, not {len(q)}."
            )
        if not (q.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._check_room(int(self.lengths.max()) + 1)
        step = self._paged.step(self._all_rows, self.lengths.clamp(max=self.max_tokens - 1), self._splits)
        output = step(self._paged.pools[0], q, k, v, checked_scale(scale, q))
        self.lengths.add_(1)
        return output

    def _prefill_row(self, row: int, start: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        output, stop = self._paged.attend_after(0, row, start, q, k, v, scale), start + len(q)
        positions = torch.arange(start, stop, device=q.device)
        rows, ends = torch.full_like(positions, row), torch.full_like(positions, stop - 1)
        self._paged.store(0, k, v, Tokens(rows, positions, ends))
        self.lengths[row].fill_(stop)
        return output[None]

    def _rows(self, first: int, count: int) -> slice:
        if not 0 <= first <= len(self.lengths) - count:
            raise BroadloomError(f"KVCache has {len(self.lengths)} rows, so {count} from row {first} on don't fit.")
        return slice(first, first + count)

    def _check(self, q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
        keys = self._paged.pools[0]
        expected = (len(self._paged.slots.counts), keys.shape[-1], keys.dtype, keys.device)
        if q.ndim != (3 if packed else 4) or (*k.shape[-2:], k.dtype, k.device) != expected:
            raise BroadloomError(
                f"This KVCache takes k and v as [{'batch' if packed else 'rows, tokens'}, {expected[0]}, {expected[1]}]"
                f" in {keys.dtype} on {keys.device}, not {list(k.shape)} in {k.dtype} on {k.device}."
            )
        check_tensors(q, k, v, packed=packed)

    def _check_room(self, tokens: int) -> None:
        if tokens > self.max_tokens:
            raise BroadloomError(
                f"A row of the KVCache would have {tokens} tokens, but max_tokens is {self.max_tokens}. "
                "Make a larger cache, or reset the row."
            )
