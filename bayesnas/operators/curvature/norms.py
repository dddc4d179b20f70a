"""Rules for norms: a standardisation, then a weight and a bias."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bayesnas.kernels.curvature import gate_reduction
from bayesnas.operators.curvature.base import Call, Rule, SampleGradients, sum_per_sample
from bayesnas.operators.samples import SampleAxis

aten = torch.ops.aten


class _Norm(NamedTuple):
    """The statistics are either `stored`, or taken along `dims` of the input seen as `view`."""

    weight_index: int
    weight_shape: tuple[int, ...]
    eps: float
    view: tuple[int, ...]
    dims: tuple[int, ...]
    stored: tuple[Tensor, Tensor] | None = None
    centred: bool = True


def _describe(call: Call) -> _Norm:
    inputs = call.args[0]
    shape = tuple(inputs.shape)
    channels = (shape[1], *[1] * (len(shape) - 2)) if len(shape) > 1 else ()
    if call.operator is aten.group_norm.default:
        return _Norm(2, channels, call.args[4], (shape[0], call.args[1], -1), (2,))
    if call.operator in (aten.layer_norm.default, aten.rms_norm.default):
        features = tuple(call.args[1])
        centred = call.operator is aten.layer_norm.default
        eps = call.args[4 if centred else 3]
        eps = torch.finfo(inputs.dtype).eps if eps is None else eps
        return _Norm(2, features, eps, shape, tuple(range(-len(features), 0)), centred=centred)
    mean, variance, measures, _, eps = call.args[3:8]
    dims = (0,) * (call.operator is aten.batch_norm.default) + tuple(range(2, len(shape)))
    stored = None if measures else (mean.view(channels), variance.view(channels))
    return _Norm(1, channels, eps, shape, dims, stored)


def _deviations(inputs: Tensor, norm: _Norm) -> tuple[Tensor, Tensor]:
    """The input less its mean, in the shape `norm.view`, and one over its variance."""
    if norm.stored:
        mean, variance = norm.stored
        return inputs - mean, (variance + norm.eps).reciprocal()
    values = inputs.reshape(norm.view)
    if norm.centred:
        values = values - values.mean(norm.dims, keepdim=True)
    return values, (values.square().mean(norm.dims, keepdim=True) + norm.eps).reciprocal()


def _standardised(inputs: Tensor, norm: _Norm) -> Tensor:
    deviations, precision = _deviations(inputs, norm)
    return (deviations * precision.sqrt()).reshape(inputs.shape)


def _squared(call: Call, h: Tensor, index: int) -> Tensor:
    inputs, norm = call.args[0], _describe(call)
    shape = call.args[index].shape
    if index > norm.weight_index:
        return h.sum_to_size(norm.weight_shape).reshape(shape)
    if index == norm.weight_index and norm.stored:
        deviations, precision = _deviations(inputs, norm)
        return (gate_reduction(h, deviations, norm.weight_shape) * precision).reshape(shape)
    if index == norm.weight_index:
        return gate_reduction(h, _standardised(inputs, norm), norm.weight_shape).reshape(shape)

    weight = call.args[norm.weight_index]
    gain = 1 if weight is None else weight.square().reshape(norm.weight_shape)
    if norm.stored:
        return h * (gain / (norm.stored[1] + norm.eps))
    return _through_statistics((h * gain).reshape(norm.view), inputs, norm).reshape(shape)


def _through_statistics(h: Tensor, inputs: Tensor, norm: _Norm) -> Tensor:
    """With `z` standardised, `J_ij = (delta_ij - (c + z_i z_j) / n) / std`; `c` is 1 if centred."""
    deviations, precision = _deviations(inputs, norm)
    z = deviations * precision.sqrt()
    count = math.prod(z.shape[dim] for dim in norm.dims)

    def mean(values: Tensor) -> Tensor:
        return values.mean(norm.dims, keepdim=True)

    hz = h * z
    others = z * mean(hz * z) - 2 * hz
    others = mean(h) - 2 * h + z * (others + 2 * mean(hz)) if norm.centred else z * others
    return torch.add(h, others, alpha=1 / count).mul_(precision).clamp_min_(0)


def _per_sample(call: Call, v: Tensor, index: int, axis: SampleAxis) -> SampleGradients:
    norm = _describe(call)
    scale: Tensor | float = 1.0
    if index == norm.weight_index and norm.stored:
        deviations, precision = _deviations(call.args[0], norm)
        v, scale = deviations.mul_(v), precision.sqrt()
    elif index == norm.weight_index:
        v = _standardised(call.args[0], norm).mul_(v)
    sums = sum_per_sample(v, norm.weight_shape, axis)
    return lambda samples: (sums(samples) * scale).reshape(-1, *call.args[index].shape)


CHANNEL_NORM = Rule(_squared, _per_sample, weights=(1, 2))
FEATURE_NORM = Rule(_squared, _per_sample, weights=(2, 3))
