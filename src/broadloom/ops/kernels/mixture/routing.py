"""Kernels of `ops.mixture.routing`. A program has all the scores of a few tokens."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from broadloom.ops.kernels.launch import cdiv, next_power_of_2
from broadloom.ops.mixture import routing
from broadloom.ops.mixture.routing import Routing
from broadloom.spec.layers import Router

TINY = tl.constexpr(routing.TINY)
_SCORES_AT_ONCE = 1024


def route_forward(logits: Tensor, spec: Router, offsets: Tensor | None, real: Tensor | None) -> Routing:
    chosen = logits.new_empty((len(logits), spec.top_k), dtype=torch.int32)
    result = Routing(chosen, *(torch.empty_like(like, dtype=torch.float32) for like in (chosen, logits, logits)))
    by_token = offsets is not None and offsets.ndim == 2
    _launch(_route_forward, logits, spec, offsets, real, *result, by_token)
    return result


def route_backward(
    logits: Tensor, spec: Router, chosen: Tensor, weights_gradient: Tensor, probabilities_gradient: Tensor | None
) -> Tensor:
    result, shares = torch.empty_like(logits), probabilities_gradient
    gradients = weights_gradient.contiguous(), None if shares is None else shares.contiguous()
    _launch(_route_backward, logits, spec, chosen, *gradients, result)
    return result


def _launch(kernel: Any, logits: Tensor, spec: Router, *arguments: Any) -> None:
    padded = next_power_of_2(spec.experts)
    at_once = max(1, _SCORES_AT_ONCE // padded)
    kernel[(cdiv(len(logits), at_once),)](
        logits, *arguments, len(logits), float(spec.scale), spec.scoring == "softmax", spec.normalised, spec.experts,
        padded, spec.top_k, at_once,
    )  # fmt: skip


@triton.jit
def _scores(logits, token, expert, tokens, SOFTMAX: tl.constexpr, EXPERTS: tl.constexpr):
    x = tl.load(logits + token * EXPERTS + expert, (token < tokens) & (expert < EXPERTS), 0.0).to(tl.float32)
    x = tl.where(expert < EXPERTS, x, -float("inf"))
    return _shares(tl.exp(x - tl.max(x, 1, keep_dims=True))) if SOFTMAX else tl.sigmoid(x)


@triton.jit
def _shares(x):
    return x / (tl.sum(x, 1, keep_dims=True) + TINY)


@triton.jit
def _shares_backward(x, gradient):
    return (gradient - tl.sum(gradient * _shares(x), 1, keep_dims=True)) / (tl.sum(x, 1, keep_dims=True) + TINY)


@triton.jit(do_not_specialize=["tokens"])
def _route_forward(
    logits, offsets, real, chosen, weights, probabilities, picked, BY_TOKEN: tl.constexpr, tokens, scale,
    SOFTMAX: tl.constexpr, NORMALISED: tl.constexpr, EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP_K: tl.constexpr,
    AT_ONCE: tl.constexpr,
):  # fmt: skip
    token, expert = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, PADDED)[None, :]
    place, inside = token * EXPERTS + expert, (token < tokens) & (expert < EXPERTS)
    scores = _scores(logits, token, expert, tokens, SOFTMAX, EXPERTS)
    keys = scores
    if offsets is not None:
        keys += tl.load(offsets + (place if BY_TOKEN else place % EXPERTS), inside, 0.0)
    # Whatever the scores, even NaN, a token gets so many different experts.
    keys = tl.where(expert < EXPERTS, tl.where(keys > -1e30, keys, -1e30), -float("inf"))
    turn = tl.full((AT_ONCE, PADDED), -1, tl.int32)  # in which an expert is chosen
    for each in range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), expert, PADDED), 1, keep_dims=True)
        turn, keys = tl.where(expert == best, each, turn), tl.where(expert == best, -float("inf"), keys)
    routed = token < tokens
    if real is not None:
        routed &= tl.load(real + token, routed, 0) != 0
    slot, taken = token * TOP_K + turn, inside & (turn >= 0)
    own = tl.where(taken & routed, scores, 0.0)
    tl.store(chosen + slot, tl.where(routed, expert, -1), taken)
    tl.store(weights + slot, scale * (_shares(own) if NORMALISED else own), taken)
    tl.store(probabilities + place, _shares(scores), inside)
    tl.store(picked + place, (taken & routed).to(tl.float32), inside)


@triton.jit(do_not_specialize=["tokens"])
def _route_backward(
    logits, chosen, weights_gradient, probabilities_gradient, result, tokens, scale, SOFTMAX: tl.constexpr,
    NORMALISED: tl.constexpr, EXPERTS: tl.constexpr, PADDED: tl.constexpr, TOP_K: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    token, expert = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, PADDED)[None, :]
    place, inside = token * EXPERTS + expert, (token < tokens) & (expert < EXPERTS)
    scores = _scores(logits, token, expert, tokens, SOFTMAX, EXPERTS)
    gradient, taken = tl.zeros((AT_ONCE, PADDED), tl.float32), tl.zeros((AT_ONCE, PADDED), tl.int1)
    for each in tl.static_range(TOP_K):
        hit = expert == tl.load(chosen + token * TOP_K + each, token < tokens, -1)
        incoming = tl.load(weights_gradient + token * TOP_K + each, token < tokens, 0.0)
        gradient, taken = tl.where(hit, scale * incoming, gradient), taken | hit
    if NORMALISED:
        gradient = tl.where(taken, _shares_backward(tl.where(taken, scores, 0.0), gradient), 0.0)
    if probabilities_gradient is not None:
        gradient += _shares_backward(scores, tl.load(probabilities_gradient + place, inside, 0.0))
    gradient = _shares_backward(scores, gradient) if SOFTMAX else (1 - scores) * gradient
    tl.store(result + place, scores * gradient, inside)
