"""Runs an S2 export in transformers, as its family's own model with this library's attention."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from broadloom.attention.interface import attention, prefill_attention
from broadloom.attention.patterns import LocalStride
from broadloom.errors import BroadloomError

_NAME = "broadloom"


def load_in_transformers(model: str | Path, **options: Any) -> Any:
    """A transformers model from an S2 export, which `AutoModelForCausalLM` refuses on purpose.

    `model` is a folder or a hub name, and the options go to `from_pretrained`. The result can generate and be trained,
    on padded or packed batches, and `save_pretrained` writes an S2 export again. Its cache keeps every key.
    """
    from broadloom.config.hub import model_folder
    from broadloom.spec.huggingface import architecture_from, read_config, split_sparse
    from broadloom.spec.layers import Attention

    try:
        import transformers
    except ImportError:
        raise BroadloomError("load_in_transformers needs transformers: pip install 'broadloom[transformers]'") from None
    folder = model_folder(model, weights=True)
    if not any(folder.glob("model*.safetensors")):
        raise BroadloomError(f"{folder} has no exported weights. Give a run's model/ folder, or use broadloom export.")
    stored = read_config(folder)
    family, sparse = split_sparse(stored)
    if sparse is None:
        raise BroadloomError(f"{model} has dense attention. Load it with AutoModelForCausalLM.from_pretrained.")
    if "attn_implementation" in options:
        raise BroadloomError("load_in_transformers: leave out attn_implementation. No other one applies the pattern.")
    transformers.AttentionInterface.register(_NAME, _attend)
    transformers.AttentionMaskInterface.register(_NAME, _real_tokens)
    model_class = getattr(transformers, family["architectures"][0])

    class SparseConfig(model_class.config_class):  # type: ignore[name-defined]
        def to_dict(self) -> dict[str, Any]:
            """Saved as its family's, the model would later load with dense attention."""
            return super().to_dict() | {key: stored[key] for key in ("model_type", "architectures", "sparse_attention")}

    architecture = architecture_from(stored, folder / "config.json")
    ours = {"text_config": _NAME} if architecture.outer else _NAME
    loaded = model_class.from_pretrained(
        folder, config=SparseConfig.from_dict(family), attn_implementation=ours, **options
    )
    for name, block in zip(architecture.block_names, architecture.blocks, strict=True):
        for layer in block.find(Attention):
            loaded.get_submodule(name).self_attn.broadloom_pattern = layer.sparse and LocalStride.from_config(sparse)
    return loaded


def _real_tokens(
    *, batch_size: int, q_length: int, q_offset: int, attention_mask: Tensor | None, device: torch.device, **_: Any
) -> Tensor:
    """The layers' attention mask: bool [batch, every position up to the last query], false on padding."""
    end = int(q_offset) + q_length
    if attention_mask is None:
        return torch.ones(batch_size, end, dtype=torch.bool, device=device)
    return attention_mask[:, :end].bool()


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    *,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_ids: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and gives [batch, tokens, heads, dim]."""
    if dropout or attention_mask.ndim != 2:
        raise BroadloomError("An S2 model takes no attention dropout, and only a [batch, tokens] attention_mask.")
    end = attention_mask.shape[1]
    q, k, v = query.transpose(1, 2), _from_start(key, end), _from_start(value, end)
    options = {"pattern": module.broadloom_pattern, "window": sliding_window, "scale": scaling, "cap": softcap}
    if not attention_mask.all():
        return torch.stack([_padded_row(*row, options) for row in zip(q, k, v, attention_mask, strict=True)]), None
    bounds = _packed_bounds(position_ids, q) if q.shape[1] == k.shape[1] else None
    if bounds is not None:
        out = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_seqlens=bounds, **options)
        return out.view(q.shape), None
    return _last_tokens(q, k, v, options), None


def _from_start(cached: Tensor, end: int) -> Tensor:
    """Puts each key at its position, on which the stripes depend.

    A static cache has unused slots after the end. A sliding one has lost its first keys, which the window hides.
    """
    held, lost = cached.transpose(1, 2)[:, :end], end - cached.shape[2]
    return pad(held, (0, 0, 0, 0, lost, 0)) if lost > 0 else held


def _last_tokens(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    return attention(q, k, v, **options) if q.shape[1] == k.shape[1] else prefill_attention(q, k, v, **options)[0]


def _padded_row(q: Tensor, k: Tensor, v: Tensor, real: Tensor, options: dict[str, Any]) -> Tensor:
    """Padding takes up no positions, so a row gives what it would give alone."""
    queries = real[-len(q) :]
    out = _last_tokens(q[None, queries], k[None, real], v[None, real], options)[0]
    return out.new_zeros(q.shape).index_put((queries,), out)


def _packed_bounds(position_ids: Tensor | None, q: Tensor) -> Tensor | None:
    """As in transformers, a document starts wherever the positions don't go up by one."""
    if position_ids is None:
        return None
    breaks = position_ids.expand(q.shape[:2]).diff() != 1
    if not breaks.any():
        return None
    starts = pad(breaks, (1, 0), value=True).flatten()
    return pad(starts, (0, 1), value=True).nonzero().squeeze(1).to(q.device)
