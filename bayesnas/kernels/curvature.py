"""The conv, FC and gate curvature rules: plain definitions, the CPU path, and the choice of path.

An FC layer is a 1x1 convolution, and a 1-D convolution has a height of 1. `h` is the diagonal of
the Hessian in a layer's outputs and `v` a factor of that Hessian. Results are float32 at least.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.kernels.backend import uses_triton

# Sizes in elements: a tile of gradients that stays in a core's cache, and a chunk of patches.
_TILE = 2**18
_PATCHES = 2**21
# From these many pixels, PyTorch's convolution beats copying patches. From these many
# multiplications a sample, it is best called on one sample at a time.
_LARGE_IMAGE = 256
_LARGE_PRODUCT = 2**24


class Geometry(NamedTuple):
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1


def plain_input_curvature(
    h: Tensor, inputs: Tensor, weight: Tensor, geometry: Geometry, masked: bool = False
) -> Tensor:
    """`(W^2)^T h`. If `masked`, it is also taken back through the ReLU that gave `inputs`."""
    h, inputs, weight = _widened(h, inputs, weight)
    result = _conv_backward(h, inputs, weight.square(), geometry, operand=0)
    return torch.ops.aten.threshold_backward(result, inputs, 0) if masked else result


def plain_weight_curvature(h: Tensor, inputs: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """`sum(h a^2)` over samples and positions, `a` being the input that a weight multiplies."""
    h, inputs, weight = _widened(h, inputs, weight)
    return _conv_backward(h, inputs.square(), weight, geometry, operand=1)


def plain_squared_gradients(
    v: Tensor, inputs: Tensor, weight: Tensor, geometry: Geometry
) -> Tensor:
    """The sum over samples of `sum(v a)^2`, the inner sum being over positions."""
    return sample_gradients(v, inputs, weight, geometry).square().sum(0)


def plain_gate_reduction(h: Tensor, activations: Tensor, shape: Sequence[int]) -> Tensor:
    """`sum(h a^2)` over all that each entry of a gate of `shape` is broadcast to."""
    h, activations = _widened(h, activations)
    return (h * activations.square()).sum_to_size(shape)


def sample_gradients(v: Tensor, inputs: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Each sample's weight gradient, from one convolution in which the samples are groups."""
    v, inputs = _widened(v, inputs)
    samples = len(v)
    if samples == 1:
        return _conv_backward(v, inputs, weight.to(v.dtype), geometry, operand=1)[None]
    stacked = v.new_empty(samples * len(weight), *weight.shape[1:])
    v, inputs = v.flatten(0, 1)[None], inputs.flatten(0, 1)[None]
    grouped = geometry._replace(groups=samples * geometry.groups)
    return _conv_backward(v, inputs, stacked, grouped, operand=1).unflatten(0, (samples, -1))


def input_curvature(
    h: Tensor, inputs: Tensor, weight: Tensor, geometry: Geometry, masked: bool = False
) -> Tensor:
    if _fuses(h, inputs, weight):
        return _input_curvature_op(h, inputs, weight, *geometry, masked)
    return plain_input_curvature(h, inputs, weight, geometry, masked)


def weight_curvature(h: Tensor, inputs: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    if _fuses(h, inputs):
        return _weight_curvature_op(h, inputs, weight.shape, *geometry, False)
    return plain_weight_curvature(h, inputs, weight, geometry)


def squared_gradients(v: Tensor, inputs: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    if v.shape[2:] == (1, 1):
        return weight_curvature(_widened(v)[0].square(), inputs, weight, geometry)
    if _fuses(v, inputs):
        return _weight_curvature_op(v, inputs, weight.shape, *geometry, True)
    v, inputs = _widened(v, inputs)
    positions = math.prod(v.shape[2:])
    if v.is_cpu and geometry.groups == 1 and positions < _LARGE_IMAGE:
        return _tiled_squared_gradients(v, inputs, weight.shape, geometry)
    alone = v.is_cpu and positions * weight.numel() >= _LARGE_PRODUCT
    step = 1 if alone else max(1, _PATCHES // weight.numel())
    total = torch.zeros_like(weight, dtype=v.dtype)
    for v_part, input_part in zip(v.split(step), inputs.split(step), strict=True):
        total += plain_squared_gradients(v_part, input_part, weight, geometry)
    return total


def gate_reduction(h: Tensor, activations: Tensor, shape: Sequence[int]) -> Tensor:
    if activations.shape == h.shape and math.prod(shape) < h.numel() and _fuses(h, activations):
        return _gate_reduction_op(h, activations, shape)
    return plain_gate_reduction(h, activations, shape)


def _fuses(*tensors: Tensor) -> bool:
    """The kernels add in float32, which would waste float64."""
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    return all(uses_triton(x) and x.dtype in dtypes and x.numel() for x in tensors)


def _widened(*tensors: Tensor) -> list[Tensor]:
    dtype = torch.float64 if any(x.dtype is torch.float64 for x in tensors) else torch.float32
    return [tensor.to(dtype) for tensor in tensors]


def _conv_backward(
    signal: Tensor, inputs: Tensor, weight: Tensor, geometry: Geometry, operand: int
) -> Tensor:
    """A convolution's gradient in its inputs (operand 0) or in its weight (operand 1)."""
    if weight.shape[2:] == (1, 1) and geometry == Geometry() and signal.stride(1) == 1:
        rows = signal.permute(0, 2, 3, 1)
        if operand == 0:
            return (rows @ weight.flatten(1)).permute(0, 3, 1, 2)
        return (rows.flatten(0, 2).T @ inputs.permute(0, 2, 3, 1).flatten(0, 2)).view(weight.shape)
    *spacing, groups = geometry
    if inputs.shape[2:] == signal.shape[2:] == (1, 1) and spacing[2] == (1, 1) and groups == 1:
        # One pixel meets one tap at most, as in the last stage of a ResNet on small images.
        y, x = geometry.padding
        if y < weight.shape[2] and x < weight.shape[3]:
            return _one_tap_backward(signal.flatten(1), inputs, weight, (y, x), operand)
    if inputs.shape[2:] == (1, 1):
        # PyTorch's fallback convolution fails on one pixel with channels-last strides.
        inputs = inputs.flatten(1).contiguous().view(inputs.shape)
    wanted = [operand == 0, operand == 1, False]
    return torch.ops.aten.convolution_backward(
        signal, inputs, weight, None, *spacing, False, (0, 0), groups, wanted
    )[operand]


def _one_tap_backward(
    rows: Tensor, inputs: Tensor, weight: Tensor, tap: tuple[int, int], operand: int
) -> Tensor:
    if operand == 0:
        return (rows @ weight[:, :, *tap]).view(inputs.shape)
    result = torch.zeros_like(weight)
    result[:, :, *tap] = rows.T @ inputs.flatten(1)
    return result


def _tiled_squared_gradients(
    v: Tensor, inputs: Tensor, shape: Sequence[int], geometry: Geometry
) -> Tensor:
    """Form each sample's gradient a tile at a time, and square it before it leaves the cache."""
    outputs, channels, height, width = shape
    (pad_y, pad_x), (gap_y, gap_x) = geometry.padding, geometry.dilation
    positions, taps = math.prod(v.shape[2:]), channels * height * width
    rows = v.flatten(2)
    total = v.new_zeros(outputs, taps)
    block = max(min(outputs, 32), min(outputs, _TILE // taps))
    # Many patches at once pay only where each pass over the totals is long.
    step = max(1, min(_PATCHES, max(_TILE, 4 * total.numel())) // (positions * taps))
    for v_part, images in zip(rows.split(step), inputs.split(step), strict=True):
        images = images.permute(0, 2, 3, 1).contiguous()  # or patches are copied value by value
        images = functional.pad(images, (0, 0, pad_x, pad_x, pad_y, pad_y))
        windows = images.unfold(1, gap_y * (height - 1) + 1, geometry.stride[0])
        windows = windows.unfold(2, gap_x * (width - 1) + 1, geometry.stride[1])
        patches = windows[..., ::gap_y, ::gap_x].movedim(3, -1).reshape(-1, positions, taps)
        for v_block, sums in zip(v_part.split(block, 1), total.split(block), strict=True):
            together = _TILE // sums.numel()
            if together > 3:
                for left, right in zip(
                    v_block.split(together), patches.split(together), strict=True
                ):
                    sums += torch.bmm(left, right).square_().sum(0)
                continue
            tile = torch.empty_like(sums)
            for left, right in zip(v_block, patches, strict=True):
                sums.addcmul_(torch.mm(left, right, out=tile), tile)
    return total.view(outputs, height, width, channels).permute(0, 3, 1, 2)


@torch.library.custom_op("bayesnas::input_curvature", mutates_args=())
def _input_curvature_op(
    h: Tensor,
    inputs: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    masked: bool,
) -> Tensor:
    from bayesnas.kernels.cuda.curvature_input import launch

    result = _like_inputs(h, inputs)
    launch(result, h, inputs, weight, (*stride, *padding, *dilation), groups, masked)
    return result


@_input_curvature_op.register_fake
def _like_inputs(h: Tensor, inputs: Tensor, *_: object) -> Tensor:
    return torch.empty_like(inputs, dtype=torch.float32)


@torch.library.custom_op("bayesnas::weight_curvature", mutates_args=())
def _weight_curvature_op(
    signal: Tensor,
    inputs: Tensor,
    shape: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    per_sample: bool,
) -> Tensor:
    from bayesnas.kernels.cuda.curvature_weight import launch

    return launch(signal, inputs, shape, (*stride, *padding, *dilation), groups, per_sample)


@torch.library.custom_op("bayesnas::gate_reduction", mutates_args=())
def _gate_reduction_op(h: Tensor, activations: Tensor, shape: Sequence[int]) -> Tensor:
    from bayesnas.kernels.cuda.curvature_gate import launch

    return launch(h, activations, shape)


@_weight_curvature_op.register_fake
@_gate_reduction_op.register_fake
def _of_shape(signal: Tensor, inputs: Tensor, shape: Sequence[int], *_: object) -> Tensor:
    return signal.new_empty(shape, dtype=torch.float32)
