"""Norm, ReLU, depthwise and pointwise convolution in one pass, an image at a time.

An image's intermediates stay in the cache, and the backward pass computes them again, so only
the output ever reaches memory. The ReLU and either convolution are optional. Without a depthwise
one, the other may have any kernel and stride.
"""

from typing import Any, NamedTuple

import torch
from numba import prange
from torch import Tensor

from bayesnas.kernels.cpu.launch import empty_images, pointer, workers
from bayesnas.kernels.cpu.simd import LANES, ROWS, TAPS, at, parallel, serial
from bayesnas.kernels.cpu.staging import (
    activate,
    copy_image,
    gather,
    mask,
    pack,
    scatter,
    summed,
    unpack_taps,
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
    """The weights and geometry of one fused convolution. `pointwise` is channels-last."""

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
    """Return `conv(relu(norm(x)))` and its moments, `[batch, 2, channel]`.

    `affine` is the norm's table, which begins with its scale, its shift and its mean.
    """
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
    with_input: bool,
    with_weights: bool,
) -> tuple[Tensor | None, Tensor, list[Tensor | None]]:
    """Return the gradient at the ReLU's input, its dots and the two weight gradients.

    The gradient is added to `into` if given. The dots, `[batch, 2, channel]`, are those of
    `sums.dots` about that mean, and are filled only if there is an `affine`.
    """
    batch, filters, window = len(x), conv.channels[1], _window(x, conv)
    grad = torch.empty_like(x) if into is None and with_input else into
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
    weight: Any = conv.pointwise if conv.depthwise is None else conv.depthwise
    rows, kernel = (1, *weight.shape[2:])[-2:]
    return height, width, channels, kernel, conv.stride, conv.dilation, rows


@serial
def _mixing(geometry: Any, kernels: int) -> tuple[bool, int, int]:
    """Whether the matrix product reads patches, the values in its rows, and their padded length."""
    window = Window(*geometry)
    area = 1 if kernels else window.rows * window.kernel
    gathers = not kernels and area * window.stride > 1
    return gathers, area * window.channels, round_up(area * window.channels, LANES)


@serial
def _forward_share(
    y: int, moments: int, inputs: Any, geometry: Any, filters: int, start: int, stop: int
) -> Any:
    x, affine, pointwise, kernels, relu = inputs
    window = Window(*geometry)
    channels, area = window.channels, window.rows * window.kernel
    gathers, depth, wide = _mixing(geometry, kernels)
    height, width = output_size(window)
    pixels, columns = height * width, round_up(filters, LANES)
    taps = tap_offsets(window)
    buffers = (
        pack(pointwise, depth if pointwise else 0, filters, (1, depth)),
        pack(kernels, area, channels, (1, area)),
        scratch(padded_layout(window)[3]),
        scratch((pixels + ROWS) * wide if kernels or gathers else 0),
        scratch((pixels + ROWS) * columns),
    )
    mixer, packed_kernels, padded, filtered, product = [address(buffer) for buffer in buffers]
    for b in range(start, stop):
        activate(padded, at(x, b * window.height * window.width * channels), affine, window, relu)
        if kernels:
            depthwise(filtered, padded, packed_kernels, window, taps)
        elif gathers:
            gather(filtered, wide, padded, window, taps)
        left, out = filtered if kernels or gathers else padded, at(y, b * pixels * filters)
        if not pointwise:
            copy_image(out, (0, filters), left, (0, columns), (1, pixels), filters)
        elif columns == filters and pixels % ROWS == 0:
            matmul(out, left, mixer, pixels, depth, columns, (wide, 1), False)
        else:
            matmul(product, left, mixer, pixels, depth, columns, (wide, 1), False)
            copy_image(out, (0, filters), product, (0, columns), (1, pixels), filters)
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
    channels, area = window.channels, window.rows * window.kernel
    inputs_each, (gathers, depth, wide) = window[0] * window[1], _mixing(geometry, kernels)
    dense = Window(window[0], window[1], channels, window.kernel, 1, window.dilation, window.rows)
    pixel, row, first, size = padded_layout(window)
    height, width = output_size(window)
    pixels, columns = height * width, round_up(filters, LANES)
    taps = tap_offsets(window)
    buffers = (
        scratch(filters * wide if pointwise else 0),
        pack(at(kernels, area - 1) if kernels else 0, area, channels, (-1, area)),
        pack(kernels, area, channels, (1, area)),
        scratch(size),
        scratch(size if kernels or gathers else 0),
        scratch(max((inputs_each + ROWS) * pixel, (pixels + ROWS) * wide)),
        scratch((pixels + ROWS) * columns),
    )
    mixer, flipped, packed_kernels, padded, spread, work, dy = [address(a) for a in buffers]
    copy_image(mixer, (0, wide), pointwise, (0, depth), (1, filters if pointwise else 0), depth)
    for b in range(start, stop):
        image, out = at(x, b * inputs_each * channels), at(grad, b * inputs_each * channels)
        activate(padded, image, affine, window, relu)
        offset, factors = b * pixels * filters, at(weights, b * filters)
        image_term_grad(
            dy, columns, at(upstream, offset), at(y, offset), factors, line, pixels, filters
        )
        if mixer_grad:
            if kernels:
                depthwise(work, padded, packed_kernels, window, taps)
            elif gathers:
                gather(work, wide, padded, window, taps)
            mixed = work if kernels or gathers else padded
            matmul(mixer_grad, dy, mixed, filters, pixels, wide, (1, columns), True)
        if not grad and not kernels:
            continue
        if pointwise:
            matmul(work, dy, mixer, pixels, filters, wide, (columns, 1), False)
        if gathers:
            buffers[4][:] = 0
            scatter(spread, work, wide, window, taps)
            rows = window.width * pixel, pixel
            copy_image(work, rows, at(spread, first), (row, pixel), geometry[:2], pixel)
        if kernels:
            filtered = work if pointwise else dy
            if kernels_grad:
                depthwise_weight_grad(kernels_grad, padded, filtered, window, taps)
            # The transposed convolution: spread by the stride, then convolve with flipped taps.
            steps = window.stride * row, window.stride * pixel
            copy_image(
                at(spread, first), steps, filtered, (width * pixel, pixel), (height, width), pixel
            )
            depthwise(work, spread, flipped, dense, taps)
        if grad:
            mask(out, work, padded, window, add, relu)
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
    _, depth, wide = _mixing(geometry, inputs[3])
    mixers = _shares(shares, wide * round_up(filters, LANES))
    kernels = _shares(shares, round_up(area, TAPS) * round_up(channels, LANES))
    for share in prange(shares):
        start, stop = share * batch // shares, (share + 1) * batch // shares
        mixer = address(mixers[share]) if pointwise_grad else 0
        kernel = address(kernels[share]) if depthwise_grad else 0
        _backward_share(
            (grad, dots, mixer, kernel), add, incoming, inputs, geometry, filters, start, stop
        )
    if pointwise_grad:
        copy_image(pointwise_grad, (0, depth), summed(mixers), (0, wide), (1, filters), depth)
    if depthwise_grad:
        unpack_taps(depthwise_grad, summed(kernels), area, channels)
    return mixers, kernels  # as in `_forward_share`


@serial
def _shares(shares: int, size: int) -> Any:
    return scratch(shares * size).reshape(shares, size)
