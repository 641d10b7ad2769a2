"""The transformer, as a list of units: an embedding, blocks and a head. Activations are [tokens, width]."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from broadloom import ops
from broadloom.attention import LocalStride
from broadloom.config.schema import LoraConfig
from broadloom.model.batch import Batch, Reach
from broadloom.model.layers.linear import Projection
from broadloom.model.splits import Splits
from broadloom.model.weights import UnitWeights
from broadloom.spec.architecture import Architecture
from broadloom.spec.parameters import Linear, Unit, block_products


class Residual(NamedTuple):
    """The residual stream, and an update that the next norm adds to it in the same pass."""

    stream: Tensor
    update: Tensor | None = None

    def settled(self) -> Tensor:
        return self.stream if self.update is None else self.stream + self.update


@dataclass(frozen=True)
class Blueprint:
    """What every layer is built from."""

    architecture: Architecture
    splits: Splits
    lora: LoraConfig | None = None

    def build(self, unit: Unit, weights: UnitWeights) -> "Embedding | Block | Head":
        if unit.kind == "block":
            return Block(self, weights, layer=unit.index - 1)
        return Embedding(self, weights) if unit.kind == "embedding" else Head(self, weights)

    def projection(self, weights: UnitWeights, prefix: str, product: tuple[Linear, ...]) -> Projection:
        # Where the tensor ranks' outputs are summed, only one of them adds the bias.
        biased = product[0].bias and (product[0].split == "rows" or self.splits.tensor.rank == 0)
        return Projection(weights, [f"{prefix}.{linear.name}" for linear in product], self.lora, biased)


class Norm:
    def __init__(self, blueprint: Blueprint, weights: UnitWeights, name: str) -> None:
        self.weight, self.bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")
        self.eps, self.splits = blueprint.architecture.norm_eps, blueprint.splits

    def __call__(self, hidden: Residual, reader: Projection | None = None) -> tuple[Tensor, Tensor]:
        """The updated stream, and its normalised form on all of the tensor group's tokens."""
        float8 = reader.float8_input if reader and self.splits.tensor.size == 1 else None
        stream, normed = ops.add_norm(hidden.stream, hidden.update, self.weight, self.bias, self.eps, float8)
        return stream, self.splits.gather_tokens(normed)


class Attention:
    def __init__(self, blueprint: Blueprint, weights: UnitWeights, layer: int) -> None:
        a, self.splits = blueprint.architecture, blueprint.splits
        prefix = a.names.block.format(layer)
        self.qkv, self.output = (blueprint.projection(weights, prefix, product) for product in block_products(a)[:2])
        self.heads, self.kv_heads = a.heads // self.splits.tensor.size, max(1, a.kv_heads // self.splits.tensor.size)
        self.head_norms = None
        if a.qk_norm:
            query, key = (weights[f"{prefix}.{name}.weight"] for name in (a.names.query_norm, a.names.key_norm))
            self.head_norms = ops.HeadNorms(query, key, a.norm_eps)
        context = self.splits.context
        first_head = self.heads * self.splits.tensor.rank + self.heads // context.size * context.rank
        first_kv_head = first_head // (a.heads // a.kv_heads)
        self.reach = Reach(layer, pattern_of(a, layer), a.window_of(layer), first_kv_head, a.kv_heads)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        mixed = self.splits.join_heads(batch.attend(self.reach, *map(self.splits.split_heads, self._heads(x, batch))))
        return self.splits.scatter_tokens(self.output(mixed.flatten(1), batch.noise))

    def _heads(self, x: Tensor, batch: Batch) -> tuple[Tensor, ...]:
        if (weight := self.qkv.bare) and weight.float8 is None and self.head_norms is None:
            return ops.rotated_heads(x, weight, batch.rotation, self.heads, self.kv_heads)
        return ops.split_and_rotate(
            self.qkv(x, batch.noise), batch.rotation, self.heads, self.kv_heads, self.head_norms
        )


class FeedForward:
    def __init__(self, blueprint: Blueprint, weights: UnitWeights, layer: int) -> None:
        a, self.splits = blueprint.architecture, blueprint.splits
        prefix = a.names.block.format(layer)
        self.up, self.down = (blueprint.projection(weights, prefix, product) for product in block_products(a)[2:])
        self.activation = ops.swiglu if a.activation == "swiglu" else ops.gelu

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self.activation is ops.swiglu and self.up.bare and self.down.bare:
            return self.splits.scatter_tokens(ops.gated_feed_forward(x, self.up.bare, self.down.bare))
        return self.splits.scatter_tokens(self.down(self.activation(self.up(x, batch.noise)), batch.noise))


class Block:
    def __init__(self, blueprint: Blueprint, weights: UnitWeights, layer: int) -> None:
        names = blueprint.architecture.names
        prefix = names.block.format(layer)
        self.mixer_norm = Norm(blueprint, weights, f"{prefix}.{names.attention_norm}")
        self.mixer = Attention(blueprint, weights, layer)
        self.feed_forward_norm = Norm(blueprint, weights, f"{prefix}.{names.feed_forward_norm}")
        self.feed_forward = FeedForward(blueprint, weights, layer)

    def __call__(self, hidden: Residual, batch: Batch) -> Residual:
        stream, normed = self.mixer_norm(hidden, self.mixer.qkv)
        stream, normed = self.feed_forward_norm(Residual(stream, self.mixer(normed, batch)), self.feed_forward.up)
        return Residual(stream, self.feed_forward(normed, batch))


class Embedding:
    """Each tensor rank looks up the tokens in its slice of the vocabulary. It needs no autograd graph."""

    def __init__(self, blueprint: Blueprint, weights: UnitWeights) -> None:
        self.splits, self.padding_token = blueprint.splits, blueprint.architecture.padding_token
        self.table = _vocabulary(blueprint, weights, blueprint.architecture.names.embedding)

    def __call__(self, batch: Batch) -> Residual:
        return Residual(self.splits.scatter_tokens(ops.embed(batch.tokens, self.table.weight, self.table.first_id)))

    def backward(self, gradient: Tensor, batch: Batch) -> None:
        gradient = self.splits.gather_tokens(gradient)
        ops.embed_backward(batch.tokens, gradient, self.table.weight, self.table.first_id, self.padding_token)


class Head:
    """Gives the final features. An objective multiplies them by `vocabulary` in chunks, so all logits never exist."""

    def __init__(self, blueprint: Blueprint, weights: UnitWeights) -> None:
        a = blueprint.architecture
        self.norm = Norm(blueprint, weights, a.names.final_norm)
        self.vocabulary = _vocabulary(blueprint, weights, a.names.embedding if a.tied else a.names.head)

    def __call__(self, hidden: Residual) -> Tensor:
        return self.norm(hidden)[1]


def pattern_of(architecture: Architecture, layer: int) -> LocalStride | None:
    if architecture.sparse is None or not architecture.is_sparse(layer):
        return None
    return LocalStride.from_config(architecture.sparse)


def _vocabulary(blueprint: Blueprint, weights: UnitWeights, name: str) -> ops.Vocabulary:
    entry, group = weights.entries[f"{name}.weight"], blueprint.splits.tensor
    return ops.Vocabulary(weights[f"{name}.weight"], group.rank * entry.rows, len(entry.box.rows), group)
