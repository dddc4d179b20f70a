# mypy: allow-untyped-defs
"""The four passes of normalise-gate-sum over the images, each one launch for all of a node's terms.

`norms` has the four rows of each term that `norm_tables.py` describes, and `places` whether the
term's statistics are measured and which column of the gates is its own.
"""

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
def moments_kernel(out, stack, others, stacked, places, batch, pixels, packs, PACK: tl.constexpr):
    """Each sample's mean and variance, `[term, batch, 2, channel]`."""
    channels, k = packs * PACK, tl.program_id(1)
    if tl.load(places + 2 * k) != 0:
        c, b = own_channels(channels)
        term = image(stack, others, stacked, k, b, batch, pixels * channels)
        # Measuring from one of the pixels keeps a large mean from cancelling the variance.
        origin = row(term, 0, c, channels)
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        squares = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for start in range(0, pixels, PIXELS):
            offsets, inside = tile(start, c, pixels, channels)
            value = tl.where(inside, values_at(term + offsets, inside) - origin, 0.0)
            total += value
            squares += value * value
        mean = tl.sum(total, 0) / pixels
        place = out + (k * batch + b) * 2 * channels + c
        tl.store(place, tl.sum(origin, 0) + mean, mask=c < channels)
        tl.store(place + channels, tl.sum(squares, 0) / pixels - mean * mean, mask=c < channels)


@generic
def weighted_sum_kernel(
    out,
    stack,
    others,
    stacked,
    norms,
    places,
    gates,
    gate_step,
    count,
    batch,
    pixels,
    packs,
    PACK: tl.constexpr,
):
    channels, tiles = packs * PACK, tl.cdiv(pixels, PIXELS)
    c, program = own_channels(channels)
    b = program // tiles
    offsets, inside = tile(program % tiles * PIXELS, c, pixels, channels)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for k in range(count):
        gate = tl.load(gates + b * gate_step + tl.load(places + 2 * k + 1))
        term = image(stack, others, stacked, k, b, batch, pixels * channels)
        centred = values_at(term + offsets, inside) - row(norms, 4 * k, c, channels)
        total += centred * (gate * row(norms, 4 * k + 2, c, channels))
        total += gate * row(norms, 4 * k + 3, c, channels)
    place = out + b.to(tl.int64) * pixels * channels + offsets
    tl.store(place, total.to(out.dtype.element_ty), mask=inside)


@generic
def dots_kernel(
    out, grads, grad_step, stack, others, stacked, norms, batch, pixels, packs, PACK: tl.constexpr
):
    """Each sample's sums of `grad` and `grad * (y - mean)`. With a `grad_step` of 0, all terms
    share one gradient.
    """
    channels, k = packs * PACK, tl.program_id(1)
    c, b = own_channels(channels)
    term = image(stack, others, stacked, k, b, batch, pixels * channels)
    grad = grads + (k * grad_step * batch + b).to(tl.int64) * pixels * channels
    mean = row(norms, 4 * k, c, channels)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    products = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for start in range(0, pixels, PIXELS):
        offsets, inside = tile(start, c, pixels, channels)
        value = values_at(grad + offsets, inside)
        total += value
        products += value * (values_at(term + offsets, inside) - mean)
    place = out + (k * batch + b) * 2 * channels + c
    tl.store(place, tl.sum(total, 0), mask=c < channels)
    tl.store(place + channels, tl.sum(products, 0), mask=c < channels)


@generic
def term_grads_kernel(
    out,
    grads,
    grad_step,
    stack,
    others,
    stacked,
    norms,
    lines,
    places,
    gates,
    gate_step,
    batch,
    pixels,
    packs,
    PACK: tl.constexpr,
):
    channels, tiles, k = packs * PACK, tl.cdiv(pixels, PIXELS), tl.program_id(1)
    c, program = own_channels(channels)
    b = program // tiles
    offsets, inside = tile(program % tiles * PIXELS, c, pixels, channels)
    term = image(stack, others, stacked, k, b, batch, pixels * channels)
    grad = grads + (k * grad_step * batch + b).to(tl.int64) * pixels * channels
    gate = tl.load(gates + b * gate_step + tl.load(places + 2 * k + 1))
    value = values_at(term + offsets, inside) * row(lines, 4 * k, c, channels)
    value += row(lines, 4 * k + 1, c, channels)
    value += values_at(grad + offsets, inside) * (gate * row(norms, 4 * k + 2, c, channels))
    place = out + (k * batch + b).to(tl.int64) * pixels * channels + offsets
    tl.store(place, value.to(out.dtype.element_ty), mask=inside)
