"""Rules for average pools, interpolation, reductions and concatenation."""

import sys

import torch
from torch import Tensor

from bayesnas.operators.curvature.base import Call, Rule, SampleGradients, sum_per_sample
from bayesnas.operators.samples import SampleAxis

aten = torch.ops.aten


def _reduction_squared(call: Call, h: Tensor, index: int) -> Tensor:
    """Each input reaches one output, so its column of the Jacobian has one entry."""
    pulled, slope = call.pull_back(index, h, torch.ones_like(h))
    return pulled * slope


def _pool_squared(call: Call, h: Tensor, index: int) -> Tensor:
    """A window's entries of the Jacobian all equal one over its divisor."""
    (inputs, *settings), pool = call.args, call.operator
    if pool is aten.avg_pool1d.default:
        kernel, stride, padding, *modes = settings
        settings = [[1, *kernel], [1, *(stride or kernel)], [0, *padding], *modes, None]
        pool, ones = aten.avg_pool2d, inputs.new_ones(1, 1, inputs.shape[-1])
    else:
        rank = 3 if pool is aten.avg_pool3d.default else 2
        ones = inputs.new_ones(1, *inputs.shape[-rank:])
    shares = pool(ones, *settings) / pool(ones, *settings[:-1], 1)
    return call.pull_back(index, h * shares[0])[0]


def _adaptive_pool_squared(call: Call, h: Tensor, index: int) -> Tensor:
    inputs, sizes = call.args
    scaled = h
    for dim in range(-len(sizes), 0):
        length, windows = inputs.shape[dim], h.shape[dim]
        edges = torch.arange(windows + 1, device=h.device) * length
        widths = (edges[1:] + windows - 1) // windows - edges[:-1] // windows
        scaled = scaled / widths.view(-1, *[1] * (-dim - 1))
    return call.pull_back(index, scaled)[0]


def _interpolation_squared(call: Call, h: Tensor, index: int) -> Tensor:
    """The Jacobian is a product of one matrix per axis. Interpolating an identity reveals each."""
    inputs, *settings = call.args
    for dim in range(2, inputs.ndim):
        length = inputs.shape[dim]
        identity = torch.eye(length, dtype=h.dtype, device=h.device)
        identity = identity.view(1, length, length, *[1] * (inputs.ndim - 3)).movedim(2, dim)
        images = call.operator(identity.expand(1, length, *inputs.shape[2:]), *settings)
        matrix = images.movedim(dim, 2).reshape(length, h.shape[dim], -1)[:, :, 0]
        h = (h.movedim(dim, -1) @ matrix.square().T).movedim(-1, dim)
    return h


def _part_per_sample(call: Call, v: Tensor, index: int, axis: SampleAxis) -> SampleGradients:
    parts, dim = call.args
    part = v.split([part.shape[dim] for part in parts], dim)[index]
    return sum_per_sample(part, part.shape, axis)


def _copy(call: Call) -> Tensor:
    """The functional form of `copy_` has no derivative of its own. `fill` may copy a number."""
    target, source = call.args[:2]
    return torch.as_tensor(source, dtype=target.dtype, device=target.device).expand_as(target)


COPY = Rule(run=_copy)
ZERO = Rule(run=lambda call: call.args[0].new_zeros(call.args[0].shape))
REDUCTION = Rule(_reduction_squared)
AVERAGE_POOL = Rule(_pool_squared)
ADAPTIVE_AVERAGE_POOL = Rule(_adaptive_pool_squared)
INTERPOLATION = Rule(_interpolation_squared)
CONCATENATION = Rule(per_sample=_part_per_sample, weights=range(sys.maxsize), reads_operands=False)
