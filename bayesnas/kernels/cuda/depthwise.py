# mypy: allow-untyped-defs
"""Norm, ReLU and depthwise convolution, for all the branches of a node in one launch.

`plans` has five numbers for each branch: its source, its kernel's side, its dilation, whether its
stride is 2, and where its weights start. `sides` has each source's height and width. The stacked
sources have `norms`; the others are read as they are.
"""

import triton
import triton.language as tl

from bayesnas.kernels.cuda.images import (
    CHANNELS,
    PIXELS,
    generic,
    image,
    own_channels,
    row,
    tile,
    values_at,
)


@generic
def depthwise_kernel(
    out,
    stack,
    others,
    stacked,
    norms,
    sides,
    plans,
    weights,
    batch,
    height,
    width,
    packs,
    PACK: tl.constexpr,
):
    channels, pixels, k = packs * PACK, height * width, tl.program_id(1)
    c, program = own_channels(channels)
    b, start = program // tl.cdiv(pixels, PIXELS), program % tl.cdiv(pixels, PIXELS) * PIXELS
    source, side, dilation, halves, first = _plan(plans, k)
    x, rows, columns = _source(stack, others, stacked, sides, source, b, batch, channels)
    scale, shift = _affine(norms, stacked, source, c, channels)
    offsets, inside = tile(start, c, pixels, channels)
    top, left = _corners(start, width, halves, side // 2 * dilation)
    taps = weights + first + c * side * side
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for i in range(side):
        for j in range(side):
            y, z = top + i * dilation, left + j * dilation
            value = _activated(x, y, z, rows, columns, c, channels, inside, scale, shift)
            total += value * values_at(taps + i * side + j, c < channels)[None, :]
    place = out + (k * batch + b).to(tl.int64) * pixels * channels + offsets
    tl.store(place, total.to(out.dtype.element_ty), mask=inside)


@generic
def depthwise_weight_grads_kernel(
    out,
    grads,
    stack,
    others,
    stacked,
    norms,
    sides,
    plans,
    weight_count,
    batch,
    height,
    width,
    packs,
    PACK: tl.constexpr,
):
    """Each sample's, `[batch, weight]`."""
    channels, pixels, k = packs * PACK, height * width, tl.program_id(1)
    c, b = own_channels(channels)
    source, side, dilation, halves, first = _plan(plans, k)
    x, rows, columns = _source(stack, others, stacked, sides, source, b, batch, channels)
    scale, shift = _affine(norms, stacked, source, c, channels)
    grad = grads + (k * batch + b).to(tl.int64) * pixels * channels
    taps = out + b.to(tl.int64) * weight_count + first + c * side * side
    for tap in range(side * side):
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for start in range(0, pixels, PIXELS):
            offsets, inside = tile(start, c, pixels, channels)
            top, left = _corners(start, width, halves, side // 2 * dilation)
            y, z = top + tap // side * dilation, left + tap % side * dilation
            value = _activated(x, y, z, rows, columns, c, channels, inside, scale, shift)
            total += value * values_at(grad + offsets, inside)
        tl.store(taps + tap, tl.sum(total, 0), mask=c < channels)


@generic
def depthwise_input_grads_kernel(
    out_stack,
    out_others,
    grads,
    stack,
    others,
    stacked,
    norms,
    sides,
    plans,
    weights,
    count,
    tiles,
    batch,
    height,
    width,
    packs,
    PACK: tl.constexpr,
):
    """For each source, after its norm, summed over the branches that read it."""
    channels, source = packs * PACK, tl.program_id(1)
    c, program = own_channels(channels)
    b, start = program // tiles, program % tiles * PIXELS
    x, rows, columns = _source(stack, others, stacked, sides, source, b, batch, channels)
    if start < rows * columns:
        offsets, inside = tile(start, c, rows * columns, channels)
        own_y, own_z = _corners(start, columns, 0, 0)
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for k in range(count):
            read, side, dilation, halves, first = _plan(plans, k)
            grad = grads + (k * batch + b).to(tl.int64) * height * width * channels
            taps = weights + first + c * side * side
            for i in range(tl.where(read == source, side, 0)):
                for j in range(side):
                    y, z = own_y + (side // 2 - i) * dilation, own_z + (side // 2 - j) * dilation
                    met = inside & (((y | z) & halves) == 0)
                    value = _pixels(grad, y >> halves, z >> halves, height, width, c, channels, met)
                    total += value[0] * values_at(taps + i * side + j, c < channels)[None, :]
        scale, shift = _affine(norms, stacked, source, c, channels)
        total = tl.where(values_at(x + offsets, inside) * scale + shift <= 0, 0.0, total)
        place = image(out_stack, out_others, stacked, source, b, batch, rows * columns * channels)
        tl.store(place + offsets, total.to(out_stack.dtype.element_ty), mask=inside)


@triton.jit
def _plan(plans, k):
    own = plans + 5 * k
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), tl.load(own + 4)


@triton.jit
def _source(stack, others, stacked, sides, source, b, batch, channels):
    rows, columns = tl.load(sides + 2 * source), tl.load(sides + 2 * source + 1)
    return image(stack, others, stacked, source, b, batch, rows * columns * channels), rows, columns


@triton.jit
def _affine(norms, stacked, source, c, channels):
    scale = tl.full((1, CHANNELS), 1.0, tl.float32)
    shift = tl.zeros((1, CHANNELS), tl.float32)
    if source < stacked:
        scale = row(norms, 4 * source + 2, c, channels)
        shift = row(norms, 4 * source + 3, c, channels)
        shift -= row(norms, 4 * source, c, channels) * scale
    return scale, shift


@triton.jit
def _corners(start, width, halves, padding):
    """The row and the column under the first tap, for each pixel of a tile."""
    p = start + tl.arange(0, PIXELS)[:, None]
    return (p // width << halves) - padding, (p % width << halves) - padding


@triton.jit
def _pixels(x, y, z, rows, columns, c, channels, inside):
    inside = inside & (y >= 0) & (y < rows) & (z >= 0) & (z < columns)
    return values_at(x + (y * columns + z) * channels + c[None, :], inside), inside


@triton.jit
def _activated(x, y, z, rows, columns, c, channels, inside, scale, shift):
    """Zero in the padding. A NaN stays one."""
    value, inside = _pixels(x, y, z, rows, columns, c, channels, inside)
    value = value * scale + shift
    return tl.where(inside & ~(value < 0), value, 0.0)
