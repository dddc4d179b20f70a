# mypy: allow-untyped-defs
"""The four passes of normalise-gate-sum, each one launch for all of a node's branches.

They mean what those of `bayesnas.kernels.cpu.sums` do. Images are channels-last and of any one
floating type; everything else, and all arithmetic, is float32.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048  # values that a program holds at a time


@triton.jit
def _pick(tensors, k):
    chosen = tensors[0]
    for slot in tl.static_range(1, len(tensors)):
        if k == slot:
            chosen = tensors[slot]
    return chosen


@triton.jit
def _tile(b, start, c, pixels, channels, PIXELS: tl.constexpr):
    """The offsets of some pixels and channels of image `b`, and which of them exist."""
    p = start + tl.arange(0, PIXELS)[:, None]
    offsets = (b.to(tl.int64) * pixels + p) * channels + c[None, :]
    return offsets, (p < pixels) & (c < channels)[None, :]


@triton.jit
def _row(table, row, c, channels):
    return tl.load(table + row * channels + c, mask=c < channels, other=0.0)[None, :]


@triton.jit
def moments_kernel(
    out, terms, batch, pixels, channels, PIXELS: tl.constexpr, CHANNELS: tl.constexpr
):
    b, k = tl.program_id(0), tl.program_id(2)
    c = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    term = _pick(terms, k)
    # Measuring from one of the pixels keeps a large mean from cancelling the variance.
    origin = _row(term, b.to(tl.int64) * pixels, c, channels).to(tl.float32)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    squares = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for start in range(0, pixels, PIXELS):
        offsets, inside = _tile(b, start, c, pixels, channels, PIXELS)
        value = tl.where(inside, tl.load(term + offsets, mask=inside).to(tl.float32) - origin, 0.0)
        total += value
        squares += value * value
    mean = tl.sum(total, 0) / pixels
    place = out + (k * batch + b) * 2 * channels + c
    tl.store(place, tl.sum(origin, 0) + mean, mask=c < channels)
    tl.store(place + channels, tl.sum(squares, 0) / pixels - mean * mean, mask=c < channels)


@triton.jit
def dots_kernel(
    out, grad, terms, means, batch, pixels, channels, PIXELS: tl.constexpr, CHANNELS: tl.constexpr
):
    b, k = tl.program_id(0), tl.program_id(2)
    c = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    term, mean = _pick(terms, k), _row(means, k, c, channels)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    products = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for start in range(0, pixels, PIXELS):
        offsets, inside = _tile(b, start, c, pixels, channels, PIXELS)
        value = tl.load(grad + offsets, mask=inside, other=0.0).to(tl.float32)
        total += value
        products += value * (tl.load(term + offsets, mask=inside, other=0.0).to(tl.float32) - mean)
    place = out + (k * batch + b) * 2 * channels + c
    tl.store(place, tl.sum(total, 0), mask=c < channels)
    tl.store(place + channels, tl.sum(products, 0), mask=c < channels)


@triton.jit(do_not_specialize=["count"])
def weighted_sum_kernel(
    out,
    terms,
    weights,
    bias,
    count,
    batch,
    pixels,
    channels,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    tiles = tl.cdiv(pixels, PIXELS)
    b, start = tl.program_id(0) // tiles, tl.program_id(0) % tiles * PIXELS
    c = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    offsets, inside = _tile(b, start, c, pixels, channels, PIXELS)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32) + _row(bias, b, c, channels)
    for k in tl.static_range(len(terms)):
        if k < count:
            value = tl.load(terms[k] + offsets, mask=inside).to(tl.float32)
            total += value * _row(weights, k * batch + b, c, channels)
    tl.store(out + offsets, total.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["count"])
def term_grads_kernel(
    outs,
    grad,
    terms,
    weights,
    line,
    count,
    batch,
    pixels,
    channels,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    tiles = tl.cdiv(pixels, PIXELS)
    b, start = tl.program_id(0) // tiles, tl.program_id(0) % tiles * PIXELS
    c = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    offsets, inside = _tile(b, start, c, pixels, channels, PIXELS)
    upstream = tl.load(grad + offsets, mask=inside).to(tl.float32)
    for k in tl.static_range(len(terms)):
        if k < count:
            value = tl.load(terms[k] + offsets, mask=inside).to(tl.float32)
            value = value * _row(line, 2 * k, c, channels) + _row(line, 2 * k + 1, c, channels)
            value += upstream * _row(weights, k * batch + b, c, channels)
            tl.store(outs[k] + offsets, value.to(grad.dtype.element_ty), mask=inside)


@torch.library.custom_op("bayesnas::moments", mutates_args=())
def moments(terms: Sequence[Tensor]) -> Tensor:
    out = _pairs(terms)
    _launch(moments_kernel, terms[0], out, _slots(terms), reductions=len(terms))
    return out


@torch.library.custom_op("bayesnas::dots", mutates_args=())
def dots(grad: Tensor, terms: Sequence[Tensor], means: Tensor) -> Tensor:
    out = _pairs(terms)
    _launch(dots_kernel, grad, out, grad, _slots(terms), means, reductions=len(terms))
    return out


@torch.library.custom_op("bayesnas::weighted_sum", mutates_args=())
def weighted_sum(terms: Sequence[Tensor], weights: Tensor, bias: Tensor) -> Tensor:
    out = torch.empty_like(terms[0])
    _launch(weighted_sum_kernel, out, out, _slots(terms), weights, bias, len(terms))
    return out


@torch.library.custom_op("bayesnas::term_grads", mutates_args=())
def term_grads(
    grad: Tensor, terms: Sequence[Tensor], weights: Tensor, line: Tensor
) -> list[Tensor]:
    outs = [torch.empty_like(grad) for _ in terms]
    _launch(term_grads_kernel, grad, _slots(outs), grad, _slots(terms), weights, line, len(terms))
    return outs


def _pairs(terms: Sequence[Tensor]) -> Tensor:
    batch, channels = terms[0].shape[:2]
    return terms[0].new_empty(len(terms), batch, 2, channels, dtype=torch.float32)


def _slots(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Pad to a multiple of 8, so that pruning seldom makes Triton compile again."""
    return (*tensors, *[tensors[0]] * (-len(tensors) % 8))


def _launch(kernel: Any, images: Tensor, *arguments: Any, reductions: int = 0) -> None:
    """A program takes one tile, or with `reductions` all the pixels of one of that many terms."""
    batch, channels, height, width = images.shape
    pixels = height * width
    columns = min(triton.next_power_of_2(channels), 64)
    rows = min(triton.next_power_of_2(pixels), TILE // columns)
    tiles = 1 if reductions else triton.cdiv(pixels, rows)
    grid = batch * tiles, triton.cdiv(channels, columns), max(reductions, 1)
    with torch.cuda.device_of(images):
        kernel[grid](*arguments, batch, pixels, channels, rows, columns)
