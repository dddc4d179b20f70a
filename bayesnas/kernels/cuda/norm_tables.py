# mypy: allow-untyped-defs
"""Batch norm's per-channel arithmetic, as in `cpu/normalisers.py`, in one launch each way.

A norm is four rows: its mean, inverse deviation, scale and bias. Its gradient is four too: the
slope and offset of the line that the statistics add, and the weight's and the bias's gradients.
"""

import triton
import triton.language as tl

from bayesnas.kernels.cuda.images import CHANNELS, generic, own_channels, row, values_at

SAMPLES = tl.constexpr(64)  # that a program holds at a time


@generic
def norms_kernel(norms, fresh, moments, given, epsilons, places, batch, pixels, channels):
    """`given` has each norm's stored mean and variance, its weight and its bias. `fresh` gets the
    batch's mean and unbiased variance.
    """
    k, c = tl.program_id(1), own_channels(channels)[0]
    mean, variance = row(given, 4 * k, c, channels), row(given, 4 * k + 1, c, channels)
    if tl.load(places + 2 * k) != 0:
        origin = row(moments, 2 * k * batch, c, channels)
        total = tl.zeros((SAMPLES, CHANNELS), tl.float32)
        squares = tl.zeros((SAMPLES, CHANNELS), tl.float32)
        for start in range(0, batch, SAMPLES):
            _b, inside, means, variances = _pairs(moments, k, start, c, batch, channels)
            offset = tl.where(inside, means - origin, 0.0)
            total += offset
            squares += offset * offset + variances
        shift = tl.sum(total, 0, keep_dims=True) / batch
        mean = origin + shift
        variance = tl.maximum(
            tl.sum(squares, 0, keep_dims=True) / batch - shift * shift, 0.0, tl.PropagateNan.ALL
        )
        count = batch.to(tl.float32) * pixels
        _store(fresh, 2 * k, c, channels, mean)
        _store(fresh, 2 * k + 1, c, channels, variance * (count / (count - 1)))
    inverse = tl.div_rn(
        1.0, tl.sqrt_rn(tl.where(c < channels, variance, 1.0) + tl.load(epsilons + k))
    )
    _store(norms, 4 * k, c, channels, mean)
    _store(norms, 4 * k + 1, c, channels, inverse)
    _store(norms, 4 * k + 2, c, channels, inverse * row(given, 4 * k + 2, c, channels))
    _store(norms, 4 * k + 3, c, channels, row(given, 4 * k + 3, c, channels))


@generic
def norm_grads_kernel(
    lines, gate_parts, dots, norms, places, gates, gate_step, batch, pixels, channels
):
    """`gate_parts`, `[block of channels, batch, term]`, add up to the gates' gradient."""
    k, c = tl.program_id(1), own_channels(channels)[0]
    column = tl.load(places + 2 * k + 1)
    mean, inverse = row(norms, 4 * k, c, channels), row(norms, 4 * k + 1, c, channels)
    scale, bias = row(norms, 4 * k + 2, c, channels), row(norms, 4 * k + 3, c, channels)
    totals = tl.zeros((SAMPLES, CHANNELS), tl.float32)
    products = tl.zeros((SAMPLES, CHANNELS), tl.float32)
    for start in range(0, batch, SAMPLES):
        b, _inside, total, product = _pairs(dots, k, start, c, batch, channels)
        place = gate_parts + (tl.program_id(0) * batch + b) * tl.num_programs(1) + column
        tl.store(place, tl.sum(total * bias + product * scale, 1, keep_dims=True), mask=b < batch)
        gate = values_at(gates + b * gate_step + column, b < batch)
        totals += gate * total
        products += gate * product
    bias_grad = tl.sum(totals, 0, keep_dims=True)
    weight_grad = tl.sum(products, 0, keep_dims=True) * inverse
    step = -scale * tl.load(places + 2 * k) / (batch.to(tl.float32) * pixels)
    slope = step * weight_grad * inverse
    _store(lines, 4 * k, c, channels, slope)
    _store(lines, 4 * k + 1, c, channels, step * bias_grad - slope * mean)
    _store(lines, 4 * k + 2, c, channels, weight_grad)
    _store(lines, 4 * k + 3, c, channels, bias_grad)


@triton.jit
def _pairs(sums, k, start, c, batch, channels):
    """Some samples, which values exist, and both halves of `[term, batch, 2, channel]`."""
    b = start + tl.arange(0, SAMPLES)[:, None]
    inside = (b < batch) & (c < channels)[None, :]
    place = sums + (k * batch + b) * 2 * channels + c[None, :]
    return b, inside, values_at(place, inside), values_at(place + channels, inside)


@triton.jit
def _store(table, index, c, channels, values):
    tl.store(table + index * channels + c[None, :], values, mask=(c < channels)[None, :])
