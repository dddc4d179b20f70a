"""Rules for operators that work element by element, with broadcasting."""

import torch
from torch import Tensor

from bayesnas.kernels.curvature import gate_reduction
from bayesnas.operators.curvature.base import Call, Rule, SampleGradients, sum_per_sample
from bayesnas.operators.samples import SampleAxis


def _slope(call: Call, like: Tensor, index: int) -> Tensor | float:
    """The derivative of each result by the element of the operand that it reads."""
    packet = getattr(call.operator, "overloadpacket", None)
    if packet is torch.ops.aten.mul:
        return call.args[1 - index]
    if packet in (torch.ops.aten.add, torch.ops.aten.sub):
        sign = -1 if packet is torch.ops.aten.sub else 1
        return sign * call.kwargs.get("alpha", 1) if index else 1
    ones = like.new_ones(()).expand_as(like)
    return call.pull_back(index, ones, at=call.args[index].expand_as(like))[0]


def _squared(call: Call, h: Tensor, index: int) -> Tensor:
    slope, shape = _slope(call, h, index), call.args[index].shape
    if isinstance(slope, Tensor):
        return gate_reduction(h, slope, shape)
    return h.sum_to_size(shape) if abs(slope) == 1 else h.sum_to_size(shape) * slope**2


def _per_sample(call: Call, v: Tensor, index: int, axis: SampleAxis) -> SampleGradients:
    slope = _slope(call, v, index)
    terms = v * slope if isinstance(slope, Tensor) or slope != 1 else v
    return sum_per_sample(terms, call.args[index].shape, axis)


def _prelu_as_pointwise(call: Call) -> Call:
    inputs, weight = call.args
    per_channel = weight.reshape(-1, *[1] * (inputs.ndim - 2))
    return Call(lambda x, slope: torch.where(x > 0, x, slope * x), (inputs, per_channel))


def _prelu_squared(call: Call, h: Tensor, index: int) -> Tensor:
    return _squared(_prelu_as_pointwise(call), h, index).reshape(call.args[index].shape)


def _prelu_per_sample(call: Call, v: Tensor, index: int, axis: SampleAxis) -> SampleGradients:
    gradients = _per_sample(_prelu_as_pointwise(call), v, index, axis)
    return lambda samples: gradients(samples).reshape(-1, *call.args[index].shape)


POINTWISE = Rule(_squared, per_sample=_per_sample, weights=range(3))
SUM_OF_TWO = Rule(_squared, per_sample=_per_sample, weights=range(2), reads_operands=False)
PRELU = Rule(_prelu_squared, _prelu_per_sample, weights=(1,))
