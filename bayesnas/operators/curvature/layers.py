"""The conv and FC rules. Every such layer is taken as a 2-D convolution."""

from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.kernels import curvature as kernels
from bayesnas.kernels.curvature import Geometry
from bayesnas.kernels.substitutes import safely
from bayesnas.operators.curvature.base import Call, Rule, SampleGradients, sum_per_sample
from bayesnas.operators.equations import spelled_out
from bayesnas.operators.samples import SampleAxis

INPUT, WEIGHT, BIAS = range(3)


class _Conv(NamedTuple):
    inputs: Tensor
    signal: Tensor
    weight: Tensor
    geometry: Geometry


def _is_linear(call: Call) -> bool:
    return call.args[WEIGHT].ndim == 2


def _as_conv(call: Call, signal: Tensor, axis: SampleAxis | None = None) -> _Conv:
    """`signal` is `h` or `v`. Given `axis`, an FC layer's rows are grouped by sample."""
    inputs, weight = call.args[:2]
    if _is_linear(call):
        rows = [axis.first(tensor) if axis else tensor[None] for tensor in (inputs, signal)]
        images = [row.reshape(len(row), -1, 1, row.shape[-1]).permute(0, 3, 1, 2) for row in rows]
        return _Conv(images[0], images[1], weight[:, :, None, None], Geometry())

    stride, padding, dilation, groups = call.args[3:]
    rank = weight.ndim - 2
    inputs, signal = (tensor.reshape(-1, *tensor.shape[-rank - 1 :]) for tensor in (inputs, signal))
    if rank == 1:
        inputs, signal, weight = (tensor.unsqueeze(2) for tensor in (inputs, signal, weight))

    def pair(values: Any, filler: int) -> tuple[int, int]:
        return (values[0] if rank == 2 else filler, values[-1])

    dilation = pair(dilation, 1)
    if isinstance(padding, str):
        height, width = (
            step * (size - 1) * (padding == "same")
            for step, size in zip(dilation, weight.shape[2:], strict=True)
        )
        padding = (height // 2, width // 2)
        if height % 2 or width % 2:
            inputs = functional.pad(inputs, (0, width % 2, 0, height % 2))
    geometry = Geometry(pair(stride, 1), pair(padding, 0), dilation, groups)
    return _Conv(inputs, signal, weight, geometry)


def _bias_shape(call: Call) -> tuple[int, ...]:
    return (*call.args[BIAS].shape, *[1] * (call.args[WEIGHT].ndim - 2))


def _squared(call: Call, h: Tensor, index: int) -> Tensor:
    shape = call.args[index].shape
    if index == BIAS:
        return h.sum_to_size(_bias_shape(call)).reshape(shape)
    inputs, h, weight, geometry = _as_conv(call, h)
    if index == WEIGHT:
        return kernels.weight_curvature(h, inputs, weight, geometry).reshape(shape)
    result = kernels.input_curvature(h, inputs, weight, geometry, masked=call.masked)
    if _is_linear(call):
        return result.permute(0, 2, 3, 1).reshape(shape)
    height = shape[-2] if call.args[WEIGHT].ndim == 4 else 1
    return result[:, :, :height, : shape[-1]].reshape(shape)


def _per_sample(call: Call, v: Tensor, index: int, axis: SampleAxis) -> SampleGradients:
    shape = call.args[index].shape
    if index == BIAS:
        sums = sum_per_sample(v, _bias_shape(call), axis)
        return lambda samples: sums(samples).reshape(-1, *shape)
    inputs, v, weight, geometry = _as_conv(call, v, axis)
    return lambda samples: kernels.sample_gradients(
        v[samples], inputs[samples], weight, geometry
    ).reshape(-1, *shape)


def _summed_squares(call: Call, v: Tensor, index: int, axis: SampleAxis) -> Tensor | None:
    if index != WEIGHT:
        return None
    inputs, v, weight, geometry = _as_conv(call, v, axis)
    return kernels.squared_gradients(v, inputs, weight, geometry).reshape(call.args[index].shape)


def _run_channels_last(call: Call) -> Tensor:
    """Convolutions and their rules are fastest in this layout, which later operators keep."""
    inputs, *others = call.args
    if inputs.ndim == 4:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    return safely(call.operator, (inputs, *others), {})


def _product_squared(call: Call, h: Tensor, index: int) -> Tensor:
    """Where each entry of the Jacobian is one entry of the other operand, or 1 for a bias."""
    return call.mapped(Tensor.square).pull_back(index, h)[0]


def _product_per_sample(call: Call, v: Tensor, index: int, axis: SampleAxis) -> SampleGradients:
    inputs, weight = call.args
    gradients = _per_sample(Call(functional.linear, (inputs, weight.mT)), v, WEIGHT, axis)
    return lambda samples: gradients(samples).mT


def _biased_squared(call: Call, h: Tensor, index: int) -> Tensor:
    squares = {name: factor**2 for name, factor in call.kwargs.items()}
    return _product_squared(replace(call, kwargs=squares), h, index)


def _biased_per_sample(call: Call, v: Tensor, index: int, axis: SampleAxis) -> SampleGradients:
    """`addmm` is `beta * bias + alpha * inputs @ weight`."""
    bias, *operands = call.args
    if index == 0:
        return sum_per_sample(v * call.kwargs.get("beta", 1), bias.shape, axis)
    v = v * call.kwargs["alpha"] if "alpha" in call.kwargs else v
    return _product_per_sample(Call(torch.mm, operands), v, WEIGHT, axis)


def _einsum_squared(call: Call, h: Tensor, index: int) -> Tensor:
    """The Jacobian's entries are the other operands' product, summed along every axis that neither
    this operand nor the result has.
    """
    equation, *operands = call.args
    terms, result = spelled_out(equation, [x.dim() for x in operands], h.dim())
    labels = sorted({label for term in terms for label in term})
    *axes, outputs = ([labels.index(label) for label in term] for term in (*terms, result))
    own, own_axes = operands.pop(index - 1), axes.pop(index - 1)
    if not operands:
        return call.pull_back(index, h)[0]
    spanned = {axis for axis, size in zip(own_axes, own.shape, strict=True) if size > 1}
    kept = sorted({axis for term in axes for axis in term} & {*spanned, *outputs})
    squares = torch.einsum(*chain(*zip(operands, axes, strict=True)), kept).square()
    return Call(torch.einsum, (own, own_axes, squares, kept, outputs)).pull_back(0, h)[0]


LINEAR = Rule(_squared, _per_sample, (WEIGHT, BIAS), _summed_squares, takes_mask=True)
CONV = replace(LINEAR, run=_run_channels_last)
MATRIX_PRODUCT = Rule(_product_squared, _product_per_sample, (WEIGHT,))
BIASED_PRODUCT = Rule(_biased_squared, _biased_per_sample, (0, 2))
EINSUM = Rule(_einsum_squared)
OTHER_CONV = Rule(_product_squared)
