"""The training model, with KV caches in place of its attention."""

import torch
from torch import Tensor

from broadloom.attention import KVCache
from broadloom.errors import BroadloomError
from broadloom.model.batch import Reach
from broadloom.model.standalone import Transformer

PREFILL_CHUNK = {"cuda": 16384, "cpu": 1024}  # tokens; activations grow with this, not with the prompt


class Decoder:
    """`batch` rows, each a sequence of its own, of up to `max_tokens`."""

    def __init__(self, model: Transformer, batch: int, max_tokens: int) -> None:
        self._model = model
        try:
            self.caches = [self._cache(block.mixer.reach, batch, max_tokens) for block in model.blocks]
        except RuntimeError as error:
            if "memory" not in str(error):
                raise
            raise BroadloomError(
                f"There isn't enough memory for a KV cache of {batch} x {max_tokens:,} tokens. "
                "Lower the batch size or the number of new tokens."
            ) from None
        self._tokens = torch.zeros(batch, dtype=torch.int64, device=model.device)
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    @property
    def cache_bytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches)

    def reset(self, row: int) -> None:
        for cache in self.caches:
            cache.reset(row)

    def prefill(self, row: int, tokens: Tensor) -> Tensor:
        """Append tokens to one row. Returns the logits [vocabulary] that follow the last."""

        def attend(reach: Reach, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self.caches[reach.layer].prefill(q[None], k[None], v[None], row=row)[0]

        device = self._model.device
        for chunk in tokens.to(device).split(PREFILL_CHUNK[device.type]):
            positions = self.caches[0].lengths[row] + torch.arange(len(chunk), device=device)
            features = self._model.features(chunk, positions, attend)
        return self._model.logits(features[-1:])[0]

    def step(self, tokens: Tensor) -> Tensor:
        """Append one token to each row. Returns logits [batch, vocabulary], which the next step may overwrite."""
        self._tokens.copy_(tokens)
        if not self.caches[0].capturable:
            return self._step()
        if self._captured is None:
            return self._step_and_capture()
        graph, logits = self._captured
        graph.replay()
        return logits

    def _step(self) -> Tensor:
        def attend(reach: Reach, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self.caches[reach.layer].decode(q, k, v)

        return self._model.logits(self._model.features(self._tokens, self.caches[0].lengths.long(), attend))

    def _step_and_capture(self) -> Tensor:
        """The first step really runs, which compiles its kernels. Capturing runs nothing, so no row moves on."""
        first = self._step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._model.device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            logits = self._step()
        self._captured = graph, logits
        return first

    def _cache(self, reach: Reach, batch: int, max_tokens: int) -> KVCache:
        model = self._model
        return KVCache(
            reach.pattern,
            batch=batch,
            max_tokens=max_tokens,
            kv_heads=reach.kv_heads,
            head_dim=model.architecture.head_dim,
            window=reach.window,
            dtype=model.dtype,
            device=model.device,
        )
