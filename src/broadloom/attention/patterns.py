"""Which blocks of the past each head reads. `LocalStride` is the mask of S2-Attention (arXiv 2407.17678)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from broadloom.errors import BroadloomError

if TYPE_CHECKING:
    from broadloom.config.schema import SparseAttentionConfig

BLOCK_SIZES = (16, 32, 64, 128)


class Pattern(ABC):
    """A causal mask over blocks of tokens, one for each KV head. Positions count from the start of a document."""

    block: int

    @abstractmethod
    def keeps(self, head: Tensor | int, query_block: Tensor, key_block: Tensor, kv_heads: int) -> Tensor:
        """Whether this KV head, one of `kv_heads`, reads the key block from the query block. The indices broadcast."""

    @abstractmethod
    def covers_past(self, kv_heads: int) -> bool:
        """Whether every query reads every earlier token through at least one head."""

    @abstractmethod
    def drops_keys(self, kv_heads: int) -> bool:
        """Whether a KV cache can shrink: some keys are skipped, and a head never returns to a key that it skipped."""

    @abstractmethod
    def check(self, kv_heads: int, tokens: int = 0) -> None:
        """Raises if the pattern doesn't fit this many KV heads, or a document this long."""

    @abstractmethod
    def _earlier_blocks(self, blocks: int, kv_heads: int) -> Tensor:
        """How many blocks before its own each query block reads: [kv heads, blocks]."""

    def block_mask(self, tokens: int, kv_heads: int) -> Tensor:
        """Bool [kv heads, query blocks, key blocks]."""
        self.check(kv_heads, tokens)
        blocks = torch.arange(-(-tokens // self.block))
        return torch.stack([self.keeps(head, blocks[:, None], blocks, kv_heads) for head in range(kv_heads)])

    def token_mask(self, tokens: int, heads: int, kv_heads: int | None = None) -> Tensor:
        """Bool [heads, tokens, tokens], for tests and for other attention functions."""
        kv_heads = heads if kv_heads is None else kv_heads
        blocks = self.block_mask(tokens, kv_heads)
        if heads % kv_heads:
            raise BroadloomError(f"token_mask: heads ({heads}) must be a multiple of kv_heads ({kv_heads}).")
        block_of = torch.arange(tokens) // self.block
        return blocks[:, block_of[:, None], block_of].tril().repeat_interleave(heads // kv_heads, dim=0)

    def density(self, tokens: int, kv_heads: int) -> float:
        """The share of dense causal attention's (query, key) pairs that one document this long keeps."""
        check_count("density: tokens", tokens, 1)
        self.check(kv_heads, tokens)
        blocks = torch.arange(-(-tokens // self.block))
        queries = (tokens - blocks * self.block).clamp(max=self.block)
        earlier = self._earlier_blocks(len(blocks), kv_heads) * self.block * queries
        own = self.keeps(torch.arange(kv_heads)[:, None], blocks, blocks, kv_heads) * (queries * (queries + 1) // 2)
        return int((earlier + own).sum()) / (kv_heads * tokens * (tokens + 1) // 2)

    def draw(self, tokens: int, kv_heads: int) -> str:
        """A text picture of each head, side by side where they fit: queries run down and keys across."""
        check_count("draw: tokens", tokens, 1)
        panels = [
            [f"head {head}"] + ["".join("·█"[kept] for kept in row[: index + 1]) for index, row in enumerate(rows)]
            for head, rows in enumerate(self.block_mask(tokens, kv_heads).tolist())
        ]
        width = max(len(line) for line in panels[-1]) + 2
        abreast = max(1, 120 // width)
        shelves = (zip(*panels[first : first + abreast], strict=True) for first in range(0, kv_heads, abreast))
        return "\n\n".join(
            "\n".join("".join(part.ljust(width) for part in line).rstrip() for line in shelf) for shelf in shelves
        )


@dataclass(frozen=True, kw_only=True)
class LocalStride(Pattern):
    """Each head reads a local window, and its own stripe of one block in every `stride` before that.

    KV head g reads key block j from query block i >= j if

        i - j < local_blocks or j < sink_blocks
        or (j + g * head_step + offset) % stride == 0 or g >= kv_heads - dense_heads

    `head_step` defaults to `max(1, stride // kv_heads)`.
    """

    block: int = 64
    local_blocks: int = 16
    stride: int
    offset: int = 0
    head_step: int | None = None
    dense_heads: int = 0
    sink_blocks: int = 0

    def __post_init__(self) -> None:
        _check_block(self.block)
        for name, least in (("local_blocks", 1), ("stride", 1), ("offset", 0), ("dense_heads", 0), ("sink_blocks", 0)):
            check_count(f"LocalStride: {name}", getattr(self, name), least)
        if self.head_step is not None:
            check_count("LocalStride: head_step", self.head_step, 0)

    @classmethod
    def from_config(cls, config: "SparseAttentionConfig") -> Self:
        """The pattern of the sparse layers under a run's `model.sparse_attention`."""
        return cls(**config.model_dump(exclude={"dense_layers"}))

    def step(self, kv_heads: int) -> int:
        """`head_step`, or its default for this many KV heads."""
        return max(1, self.stride // kv_heads) if self.head_step is None else self.head_step

    def keeps_forever(self, head: Tensor | int, key_block: Tensor, kv_heads: int) -> Tensor:
        """Whether this head still reads the key block once it has left the local window."""
        on_stripe = (key_block + head * self.step(kv_heads) + self.offset) % self.stride == 0
        return on_stripe | (key_block < self.sink_blocks) | (head >= kv_heads - self.dense_heads)

    def keeps(self, head: Tensor | int, query_block: Tensor, key_block: Tensor, kv_heads: int) -> Tensor:
        local = key_block > query_block - self.local_blocks
        return (key_block <= query_block) & (local | self.keeps_forever(head, key_block, kv_heads))

    def covers_past(self, kv_heads: int) -> bool:
        self.check(kv_heads)
        stripes = {head * self.step(kv_heads) % self.stride for head in range(kv_heads)}
        return self.dense_heads > 0 or len(stripes) == self.stride

    def drops_keys(self, kv_heads: int) -> bool:
        self.check(kv_heads)
        return self.stride > 1 and self.dense_heads < kv_heads

    def check(self, kv_heads: int, tokens: int = 0) -> None:
        check_count("LocalStride: kv_heads", kv_heads, 1)
        if self.dense_heads > kv_heads:
            raise BroadloomError(
                f"LocalStride: dense_heads is {self.dense_heads}, but there are only {kv_heads} KV heads. Lower it."
            )

    def _earlier_blocks(self, blocks: int, kv_heads: int) -> Tensor:
        index = torch.arange(blocks)
        forever = self.keeps_forever(torch.arange(kv_heads)[:, None], index, kv_heads).long()
        first_local = (index - self.local_blocks + 1).clamp(min=0)
        return (forever.cumsum(1) - forever)[:, first_local] + index - first_local


class BlockPattern(Pattern):
    """Any block mask: bool [kv heads or 1, query blocks, key blocks].

    Attention stays causal, so entries above the diagonal count for nothing. The mask is copied, and serves every
    document that it is large enough for. A query that reads no key gives zeros.
    """

    def __init__(self, block: int, mask: Tensor) -> None:
        _check_block(block)
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
            raise BroadloomError(f"BlockPattern: mask must be a tensor of torch.bool, not {found}.")
        if mask.ndim != 3 or mask.shape[1] != mask.shape[2] or mask.numel() == 0:
            raise BroadloomError(
                f"BlockPattern: mask has shape {list(mask.shape)}. It must be [kv heads or 1, blocks, blocks]."
            )
        self.block = block
        # An inference tensor has no version counter, and the tables made from it could not be cached.
        with torch.inference_mode(False):
            self.mask = mask.cpu().tril()

    @classmethod
    def from_function(
        cls, keeps: Callable[[Any, Any, Any], Any], *, block: int, tokens: int, kv_heads: int = 1
    ) -> Self:
        """Builds the mask for documents of up to `tokens` from `keeps(head, query_block, key_block)`.

        The function is given index tensors that broadcast. One that can't take them, because it uses `if` or `or`,
        is called with integers for each entry instead, which is slower.
        """
        _check_block(block)
        check_count("BlockPattern.from_function: tokens", tokens, 1)
        check_count("BlockPattern.from_function: kv_heads", kv_heads, 1)
        heads, blocks = torch.arange(kv_heads)[:, None, None], torch.arange(-(-tokens // block))
        indices = torch.broadcast_tensors(heads, blocks[:, None], blocks)
        try:
            mask = torch.as_tensor(keeps(heads, blocks[:, None], blocks))
        except (RuntimeError, TypeError, ValueError, KeyError):
            entry = np.frompyfunc(lambda head, query, key: key <= query and keeps(head, query, key), 3, 1)
            mask = torch.from_numpy(entry(*(index.numpy() for index in indices)).astype(bool))
        return cls(block, mask.expand(indices[0].shape))

    @classmethod
    def _around(cls, block: int, mask: Tensor) -> Self:
        """Wraps another pattern's mask with no copy, so that both share the tables cached for it."""
        pattern = cls.__new__(cls)
        pattern.block, pattern.mask = block, mask
        return pattern

    def __repr__(self) -> str:
        return f"BlockPattern(block={self.block}, mask=<bool {list(self.mask.shape)}>)"

    @property
    def max_tokens(self) -> int:
        """The longest document that the mask describes."""
        return self.mask.shape[1] * self.block

    def keeps(self, head: Tensor | int, query_block: Tensor, key_block: Tensor, kv_heads: int) -> Tensor:
        return self.mask.expand(kv_heads, -1, -1)[head, query_block, key_block]

    def covers_past(self, kv_heads: int | None = None) -> bool:
        self.check(kv_heads or len(self.mask))
        return not self._skipped().all(dim=0).any()

    def drops_keys(self, kv_heads: int | None = None) -> bool:
        self.check(kv_heads or len(self.mask))
        skipped = self._skipped()
        return bool(skipped.any() and not (skipped[:, :-1] & self.mask[:, 1:]).any())

    def check(self, kv_heads: int, tokens: int = 0) -> None:
        if len(self.mask) != 1 and len(self.mask) != kv_heads:
            raise BroadloomError(
                f"BlockPattern: the mask is for {len(self.mask)} heads, but there are {kv_heads} KV heads. "
                "Give one mask for each KV head, or one for all."
            )
        if tokens > self.max_tokens:
            raise BroadloomError(
                f"BlockPattern: the mask describes {self.max_tokens} tokens, but a document has {tokens}. "
                f"Build it with at least {-(-tokens // self.block)} blocks a side."
            )

    def _earlier_blocks(self, blocks: int, kv_heads: int) -> Tensor:
        return self.mask[:, :blocks, :blocks].tril(-1).sum(dim=2).expand(kv_heads, -1)

    def _skipped(self) -> Tensor:
        return (~self.mask).tril()


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt) or value < least:
        raise BroadloomError(f"{name} must be an integer of at least {least}, not {value!r}.")


def _check_block(block: int) -> None:
    if not isinstance(block, int) or block not in BLOCK_SIZES:
        raise BroadloomError(f"A pattern's block must be 16, 32, 64 or 128 tokens, not {block!r}.")
