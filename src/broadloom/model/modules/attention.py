"""Our packed attention kernel, as an attention function of transformers."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from broadloom.attention import attention

OURS = "broadloom_packed"

_HARMLESS = ("position_ids", "cache_position")


class UnfitError(Exception):
    """The model asks for something that this way of running it can't give."""


class ChangedScoresError(UnfitError):
    """Such as a soft cap or sinks. torch's fused attention would drop them too, and say nothing."""


@dataclass(frozen=True)
class Mask:
    """Takes the place of the tokens-by-tokens mask. A model that computes with its mask fails on this, as it should."""

    window: int | None
    bounds: Tensor | None = None  # of packed documents, once they are known

    def __getitem__(self, index: Any) -> "Mask":
        if any(part not in (slice(None), slice(0, None), ...) for part in (index if type(index) is tuple else [index])):
            raise UnfitError("it takes a part of its mask")
        return self


def register() -> None:
    import transformers

    transformers.AttentionInterface.register(OURS, _attend)
    transformers.AttentionMaskInterface.register(OURS, _mask)


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Mask:
    if use_vmap:
        raise UnfitError("it has a mask of its own")
    return Mask(local_size)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and gives [batch, tokens, heads, dim]."""
    for name, other in others.items():
        if isinstance(other, Tensor | float) and name not in _HARMLESS:
            raise ChangedScoresError(f"its attention takes {name}")
    if dropout or not isinstance(attention_mask, Mask):
        raise UnfitError("its attention has dropout" if dropout else "it has a mask of its own")
    bounds, width = attention_mask.bounds, value.shape[-1]
    if width < query.shape[-1]:  # as under latent attention
        value = pad(value, (0, query.shape[-1] - width))
    q, k, v = (x.to(value.dtype).transpose(1, 2) for x in (query, key, value))
    if bounds is None:
        return attention(q, k, v, window=attention_mask.window, scale=scaling)[..., :width], None
    mixed = attention(q[0], k[0], v[0], cu_seqlens=bounds, window=attention_mask.window, scale=scaling)
    return mixed[None, ..., :width], None
