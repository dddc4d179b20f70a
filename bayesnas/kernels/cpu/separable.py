"""Norm, ReLU, depthwise and pointwise convolution in one pass, an image at a time.

An image's intermediates stay in the cache, and the backward pass computes them again, so only
the output ever reaches memory. The ReLU and either convolution are optional.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bayesnas.kernels.cpu.launch import empty_images, pointer, workers
from bayesnas.kernels.cpu.simd import (
    LANES,
    ROWS,
    TAPS,
    at,
    floats,
    fma,
    if_greater,
    load,
    load_first,
    parallel,
    serial,
    splat,
    store,
    store_first,
    zero,
)
from bayesnas.kernels.cpu.sums import image_dots, image_moments, image_term_grad
from bayesnas.kernels.cpu.tiles import (
    Window,
    address,
    depthwise,
    depthwise_weight_grad,
    matmul,
    output_size,
    padded_layout,
    round_up,
    scratch,
    tap_offsets,
)


class Conv(NamedTuple):
    """The weights and geometry of one fused convolution."""

    pointwise: Tensor | None
    depthwise: Tensor | None
    stride: int
    dilation: int
    relu: bool = True

    @property
    def channels(self) -> tuple[int, int]:
        """Of its input and its output."""
        if self.pointwise is not None:
            return self.pointwise.shape[1], len(self.pointwise)
        assert self.depthwise is not None
        return len(self.depthwise), len(self.depthwise)


# An output's gradient, left as `(grad, weights, line)`, in the sense of `sums.term_grads`.
Upstream = tuple[Tensor, Tensor, Tensor]


def forward(x: Tensor, affine: Tensor | None, conv: Conv) -> tuple[Tensor, Tensor]:
    """Return `conv(relu(affine[0] * x + affine[1]))` and its moments, `[batch, 2, channel]`."""
    batch, filters, window = len(x), conv.channels[1], _window(x, conv)
    y = empty_images(batch, filters, *(-(-side // conv.stride) for side in x.shape[2:]))
    moments = x.new_empty(batch, 2, filters)
    inputs = _inputs(x, affine, conv)
    _forward(y.data_ptr(), moments.data_ptr(), inputs, window, filters, batch, workers(batch))
    return y, moments


def backward(
    upstream: Upstream,
    y: Tensor,
    x: Tensor,
    affine: Tensor | None,
    conv: Conv,
    into: Tensor | None,
    with_weights: bool,
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Return the gradient at the ReLU's input, its dots and the two weight gradients.

    The gradient is added to `into` if given. The dots, `[batch, 2, channel]`, are those of
    `sums.dots` about the mean `affine[2]`, and are filled only if there is an `affine`.
    """
    batch, filters, window = len(x), conv.channels[1], _window(x, conv)
    grad = torch.empty_like(x) if into is None else into
    dots = x.new_empty(batch, 2, x.shape[1])
    weight_grads = [
        torch.empty_like(weight) if with_weights and weight is not None else None
        for weight in (conv.pointwise, conv.depthwise)
    ]
    outputs = tuple(map(pointer, (grad, dots, *weight_grads)))
    inputs = _inputs(x, affine, conv)
    incoming = tuple(map(pointer, (y, *upstream)))
    _backward(outputs, into is not None, incoming, inputs, window, filters, batch, workers(batch))
    return grad, dots, weight_grads


def _inputs(x: Tensor, affine: Tensor | None, conv: Conv) -> tuple[int, ...]:
    return *map(pointer, (x, affine, conv.pointwise, conv.depthwise)), int(conv.relu)


def _window(x: Tensor, conv: Conv) -> tuple[int, ...]:
    _, channels, height, width = x.shape
    kernel = 1 if conv.depthwise is None else conv.depthwise.shape[-1]
    rows = kernel if conv.depthwise is not None and conv.depthwise.dim() == 4 else 1
    return height, width, channels, kernel, conv.stride, conv.dilation, rows


@serial
def _pack(weights: int, rows: int, columns: int, steps: Any) -> Any:
    """Copy a strided matrix into rows of whole vectors."""
    width = round_up(columns, LANES)
    packed = scratch(rows * width)
    if weights:
        for row in range(rows):
            for column in range(columns):
                packed[row * width + column] = floats(weights)[row * steps[0] + column * steps[1]]
    return packed


@serial
def _summed(shares: Any) -> int:
    """The address of the first worker's share, to which the others' are added."""
    total = shares[0]
    for share in range(1, len(shares)):
        for index in range(len(total)):
            total[index] += shares[share, index]
    return address(total)


@serial
def _unpack_taps(out: int, packed: int, taps: int, channels: int) -> None:
    for tap in range(taps):
        row = floats(at(packed, tap * round_up(channels, LANES)))
        for channel in range(channels):
            floats(out)[channel * taps + tap] = row[channel]


@serial
def _activate(padded: int, image: int, affine: int, window: Window, relu: int) -> None:
    pixel, row, first, _ = padded_layout(window)
    channels, floor = window.channels, splat(np.float32(0 if relu else -np.inf))
    for y in range(window.height):
        for x in range(window.width):
            for c in range(0, channels, LANES):
                left = channels - c
                value = load_first(image, (y * window.width + x) * channels + c, left)
                if affine:
                    shift = load_first(affine, channels + c, left)
                    value = fma(value, load_first(affine, c, left), shift)
                value = if_greater(value, floor, value, floor)
                store(padded, first + y * row + x * pixel + c, value)


@serial
def _copy(out: int, out_steps: Any, source: int, steps: Any, size: Any, channels: int) -> None:
    """Copy an image between two layouts, each given as floats a row and floats a pixel."""
    for y in range(size[0]):
        for x in range(size[1]):
            for c in range(0, channels, LANES):
                value = load_first(source, y * steps[0] + x * steps[1] + c, channels - c)
                store_first(out, y * out_steps[0] + x * out_steps[1] + c, channels - c, value)


@serial
def _mask(out: int, grad: int, padded: int, window: Window, add: bool, relu: int) -> None:
    """Pass `grad` back through the ReLU whose output is in `padded`."""
    pixel, row, first, _ = padded_layout(window)
    floor = splat(np.float32(0 if relu else -np.inf))
    for y in range(window.height):
        for x in range(window.width):
            p = y * window.width + x
            for c in range(0, window.channels, LANES):
                left, index = window.channels - c, p * window.channels + c
                active = load(padded, first + y * row + x * pixel + c)
                value = if_greater(active, floor, load(grad, p * pixel + c), zero())
                store_first(
                    out, index, left, value + load_first(out, index, left) if add else value
                )


@serial
def _forward_share(
    y: int, moments: int, inputs: Any, geometry: Any, filters: int, start: int, stop: int
) -> Any:
    x, affine, pointwise, kernels, relu = inputs
    window = Window(*geometry)
    channels, area = window.channels, window.rows * window.kernel
    pixel, _, _, size = padded_layout(window)
    height, width = output_size(window)
    pixels, columns = height * width, round_up(filters, LANES)
    taps = tap_offsets(window)
    buffers = (
        _pack(pointwise, channels if pointwise else 0, filters, (1, channels)),
        _pack(kernels, area, channels, (1, area)),
        scratch(size),
        scratch((pixels + ROWS) * pixel if kernels else 0),
        scratch((pixels + ROWS) * columns),
    )
    mixer, packed_kernels, padded, filtered, product = [address(buffer) for buffer in buffers]
    for b in range(start, stop):
        _activate(padded, at(x, b * window.height * window.width * channels), affine, window, relu)
        if kernels:
            depthwise(filtered, padded, packed_kernels, window, taps)
        left, out = filtered if kernels else padded, at(y, b * pixels * filters)
        if not pointwise:
            _copy(out, (0, filters), left, (0, columns), (1, pixels), filters)
        elif columns == filters and pixels % ROWS == 0:
            matmul(out, left, mixer, pixels, channels, columns, (pixel, 1), False)
        else:
            matmul(product, left, mixer, pixels, channels, columns, (pixel, 1), False)
            _copy(out, (0, filters), product, (0, columns), (1, pixels), filters)
        image_moments(at(moments, b * 2 * filters), out, pixels, filters)
    return buffers  # or Numba would free them once their addresses are taken


@serial
def _backward_share(
    outputs: Any,
    add: bool,
    incoming: Any,
    inputs: Any,
    geometry: Any,
    filters: int,
    start: int,
    stop: int,
) -> Any:
    grad, dots, mixer_grad, kernels_grad = outputs
    y, upstream, weights, line = incoming
    x, affine, pointwise, kernels, relu = inputs
    window = Window(*geometry)
    channels, area, inputs_each = (
        window.channels,
        window.rows * window.kernel,
        window[0] * window[1],
    )
    dense = Window(window[0], window[1], channels, window.kernel, 1, window.dilation, window.rows)
    pixel, row, first, size = padded_layout(window)
    height, width = output_size(window)
    pixels, columns = height * width, round_up(filters, LANES)
    taps = tap_offsets(window)
    buffers = (
        scratch(filters * pixel if pointwise else 0),
        _pack(at(kernels, area - 1) if kernels else 0, area, channels, (-1, area)),
        _pack(kernels, area, channels, (1, area)),
        scratch(size),
        scratch(size if kernels else 0),
        scratch((inputs_each + ROWS) * pixel),
        scratch((pixels + ROWS) * columns),
    )
    mixer, flipped, packed_kernels, padded, spread, work, dy = [address(a) for a in buffers]
    _copy(mixer, (0, pixel), pointwise, (0, channels), (1, filters if pointwise else 0), channels)
    for b in range(start, stop):
        image, out = at(x, b * inputs_each * channels), at(grad, b * inputs_each * channels)
        _activate(padded, image, affine, window, relu)
        offset, factors = b * pixels * filters, at(weights, b * filters)
        image_term_grad(
            dy, columns, at(upstream, offset), at(y, offset), factors, line, pixels, filters
        )
        if mixer_grad:
            if kernels:
                depthwise(work, padded, packed_kernels, window, taps)
            mixed = work if kernels else padded
            matmul(mixer_grad, dy, mixed, filters, pixels, pixel, (1, columns), True)
        if pointwise:
            matmul(work, dy, mixer, pixels, filters, pixel, (columns, 1), False)
        if kernels:
            filtered = work if pointwise else dy
            if kernels_grad:
                depthwise_weight_grad(kernels_grad, padded, filtered, window, taps)
            # The transposed convolution: spread by the stride, then convolve with flipped taps.
            steps = window.stride * row, window.stride * pixel
            _copy(
                at(spread, first), steps, filtered, (width * pixel, pixel), (height, width), pixel
            )
            depthwise(work, spread, flipped, dense, taps)
        _mask(out, work, padded, window, add, relu)
        if affine:
            means = at(affine, 2 * channels)
            image_dots(at(dots, b * 2 * channels), out, image, means, inputs_each, channels)
    return buffers


@parallel
def _forward(
    y: int, moments: int, inputs: Any, geometry: Any, filters: int, batch: int, shares: int
) -> None:
    for share in prange(shares):
        start, stop = share * batch // shares, (share + 1) * batch // shares
        _forward_share(y, moments, inputs, geometry, filters, start, stop)


@parallel
def _backward(
    outputs: Any,
    add: bool,
    incoming: Any,
    inputs: Any,
    geometry: Any,
    filters: int,
    batch: int,
    shares: int,
) -> Any:
    grad, dots, pointwise_grad, depthwise_grad = outputs
    channels, area = geometry[2], geometry[3] * geometry[6]
    pixel = round_up(channels, LANES)
    mixers = _shares(shares, pixel * round_up(filters, LANES))
    kernels = _shares(shares, round_up(area, TAPS) * pixel)
    for share in prange(shares):
        start, stop = share * batch // shares, (share + 1) * batch // shares
        mixer = address(mixers[share]) if pointwise_grad else 0
        kernel = address(kernels[share]) if depthwise_grad else 0
        _backward_share(
            (grad, dots, mixer, kernel), add, incoming, inputs, geometry, filters, start, stop
        )
    if pointwise_grad:
        _copy(pointwise_grad, (0, channels), _summed(mixers), (0, pixel), (1, filters), channels)
    if depthwise_grad:
        _unpack_taps(depthwise_grad, _summed(kernels), area, channels)
    return mixers, kernels  # as in `_forward_share`


@serial
def _shares(shares: int, size: int) -> Any:
    return scratch(shares * size).reshape(shares, size)
