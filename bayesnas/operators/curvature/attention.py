"""Rules for softmax and for attention."""

import math

import torch
from torch import Tensor

from bayesnas.operators.curvature.base import Call, Rule, SampleGradients, sum_per_sample
from bayesnas.operators.samples import SampleAxis

QUERY, KEY, VALUE, MASK = range(4)


def _through_softmax(h: Tensor, p: Tensor, dim: int) -> Tensor:
    """`J_ij = p_i (delta_ij - p_j)` is log-softmax's Jacobian with its rows scaled by `p`."""
    return _through_log_softmax(h * p.square(), p, dim)


def _through_log_softmax(h: Tensor, p: Tensor, dim: int) -> Tensor:
    return h * (1 - p).square() + p.square() * (h.sum(dim, keepdim=True) - h)


def _softmax_squared(call: Call, h: Tensor, index: int) -> Tensor:
    logits, dim = call.args[:2]
    return _through_softmax(h, logits.softmax(dim), dim)


def _log_softmax_squared(call: Call, h: Tensor, index: int) -> Tensor:
    logits, dim = call.args[:2]
    return _through_log_softmax(h, logits.softmax(dim), dim)


def _attend(call: Call) -> tuple[Tensor, Tensor, Tensor, float]:
    """The attention weights, the key and the value of every head, and the scale of the scores."""
    query, key, value, mask, _, causal = call.args
    if call.kwargs.get("enable_gqa"):
        key, value = (
            tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3)
            for tensor in (key, value)
        )
    scale = call.kwargs.get("scale")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query * scale) @ key.mT
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    # A query that may see no key attends to nothing.
    return scores.softmax(-1).nan_to_num_(), key, value, scale


def _attention_squared(call: Call, h: Tensor, index: int) -> Tensor:
    """The rules of its steps in turn: a product, a softmax and a product."""
    p, key, value, scale = _attend(call)
    result = p.square().mT @ h if index == VALUE else _through_softmax(h @ value.square().mT, p, -1)
    if index == QUERY:
        result = result @ (key * scale).square()
    elif index == KEY:
        result = result.mT @ (call.args[QUERY] * scale).square()
    shape = call.args[index].shape
    if index in (KEY, VALUE) and call.kwargs.get("enable_gqa"):
        result = result.unflatten(-3, (shape[-3], -1)).sum(-3)
    return result.sum_to_size(shape)


def _mask_per_sample(call: Call, v: Tensor, index: int, axis: SampleAxis) -> SampleGradients:
    p, _, value, _ = _attend(call)
    weighted = p * (v @ value.mT)
    return sum_per_sample(
        weighted - p * weighted.sum(-1, keepdim=True), call.args[MASK].shape, axis
    )


SOFTMAX = Rule(_softmax_squared)
LOG_SOFTMAX = Rule(_log_softmax_squared)
ATTENTION = Rule(_attention_squared, _mask_per_sample, weights=(MASK,))
