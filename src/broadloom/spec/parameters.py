"""Each parameter of a model is declared once. Buffers, the optimizer, checkpoints and the export all read this."""

import math
from dataclasses import dataclass
from typing import Literal

# Weights, shards and vocabulary slices start at multiples of this, which keeps matmuls and collectives aligned.
ALIGNMENT = 64
NF4_BLOCK, NF4_BLOCK_BYTES = 64, 36  # weights that share an fp32 scale, and their bytes with it
NF4_ELEMENTS = NF4_BLOCK_BYTES // 2  # that a block takes of a buffer in bf16. In fp32, half of them stay empty.

Role = Literal["embedding", "matrix", "router", "adapter", "filter", "norm", "bias", "buffer"]
Split = Literal["rows", "columns", "vocabulary", "experts"]


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@dataclass(frozen=True)
class Parameter:
    name: str  # as in transformers' modules; an adapter's is `<layer>.lora_A.weight` or `lora_B`
    shape: tuple[int, ...]
    role: Role
    init: Literal["normal", "uniform", "log_of_uniform", "constant"] = "constant"
    scale: float = 0.0  # the standard deviation, the bound or the value
    split: Split | None = None  # over tensor ranks; None gives each a copy
    most_parts: int | None = None  # a KV head isn't cut: beyond this many tensor ranks, parts are copied
    sections: tuple[int, ...] = ()  # the rows of the matrices that it stacks; a rank gets a share of each
    joined: bool = False  # lies right after the one before it, so that one matmul serves both
    multiplied: float = 0.0  # the share of it that a token is multiplied by, for counting FLOPs
    # Its names in the family's files, after its block's. With `{}`, each expert has these matrices, and it stacks them.
    stored_as: tuple[str, ...] = ()
    frozen: bool = False
    quantized: bool = False  # frozen, and kept in NF4

    @property
    def decays(self) -> bool:
        return self.role in ("embedding", "matrix", "router", "adapter", "filter")

    @property
    def is_constant(self) -> bool:
        """A buffer gets no gradient, but a run may move it."""
        return self.frozen and self.role != "buffer"

    @property
    def matrix(self) -> tuple[int, int]:
        """Rows and columns. A vector is one column, and a stack of matrices has a row for each."""
        return math.prod(self.shape[:1]), math.prod(self.shape[1:])

    @property
    def fused(self) -> int:
        """Each matrix of a stack is so many of the family's own, one under the other."""
        return max(1, len(self.stored_as))

    @property
    def own_shape(self) -> tuple[int, ...]:
        """Of one of the family's own matrices."""
        return (self.shape[-2] // self.fused, self.shape[-1])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def parts(self, tensor_ranks: int) -> int:
        """How many different shares the tensor ranks hold."""
        return min(tensor_ranks, self.most_parts or tensor_ranks) if self.split else 1

    def share(self, tensor_ranks: int) -> tuple[int, int]:
        """The rows and columns that each tensor rank has room for. A vocabulary is padded."""
        (rows, columns), parts = self.matrix, self.parts(tensor_ranks)
        if self.split == "columns":
            return rows, columns // parts
        return round_up(rows, parts * (ALIGNMENT if self.split == "vocabulary" else 1)) // parts, columns
