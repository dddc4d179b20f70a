"""The four passes of normalise-gate-sum, on float32 channels-last images.

`gated_sum` defines what they add up to.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bayesnas.kernels.cpu.launch import workers
from bayesnas.kernels.cpu.simd import (
    LANES,
    at,
    fma,
    load_first,
    parallel,
    serial,
    splat,
    store_first,
    zero,
)


def moments(terms: Sequence[Tensor]) -> Tensor:
    """Each image's mean and variance, as `[term, batch, 2, channel]`."""
    batch, _, channels = shape = _shape(terms[0])
    out = terms[0].new_empty(len(terms), batch, 2, channels)
    _moments(out.data_ptr(), _addresses(terms), shape)
    return out


def weighted_sum(terms: Sequence[Tensor], weights: Tensor, bias: Tensor) -> Tensor:
    """`bias[b, c] + sum of weights[k, b, c] * terms[k]`."""
    out = torch.empty_like(terms[0])
    _weighted_sum(
        out.data_ptr(), _addresses(terms), weights.data_ptr(), bias.data_ptr(), _shape(out)
    )
    return out


def dots(grad: Tensor, terms: Sequence[Tensor], means: Tensor) -> Tensor:
    """Each image's sums of `grad` and `grad * (term - mean)`, as `[term, batch, 2, channel]`."""
    batch, _, channels = shape = _shape(grad)
    out = grad.new_empty(len(terms), batch, 2, channels)
    _dots(out.data_ptr(), grad.data_ptr(), _addresses(terms), means.data_ptr(), shape)
    return out


def term_grads(
    grad: Tensor, terms: Sequence[Tensor], weights: Tensor, line: Tensor
) -> list[Tensor]:
    """`weights[k, b, c] * grad + line[k, 0, c] * terms[k] + line[k, 1, c]` for each term."""
    outs = [torch.empty_like(grad) for _ in terms]
    factors = weights.data_ptr(), line.data_ptr()
    _term_grads(_addresses(outs), grad.data_ptr(), _addresses(terms), *factors, _shape(grad))
    return outs


def _shape(images: Tensor) -> tuple[int, int, int]:
    batch, channels, height, width = images.shape
    workers(batch)
    return batch, height * width, channels


def _addresses(tensors: Sequence[Tensor]) -> Any:
    return np.array([tensor.data_ptr() for tensor in tensors], np.int64)


@serial
def image_moments(out: int, image: int, pixels: int, channels: int) -> None:
    share = splat(np.float32(1 / pixels))
    for c in range(0, channels, LANES):
        left = channels - c
        # Measuring from one of the pixels keeps a large mean from cancelling the variance.
        origin = load_first(image, c, left)
        total, squares = zero(), zero()
        for p in range(pixels):
            value = load_first(image, p * channels + c, left) - origin
            total, squares = total + value, fma(value, value, squares)
        mean = total * share
        store_first(out, c, left, origin + mean)
        store_first(out, channels + c, left, squares * share - mean * mean)


@serial
def image_dots(out: int, grad: int, term: int, means: int, pixels: int, channels: int) -> None:
    for c in range(0, channels, LANES):
        left = channels - c
        mean = load_first(means, c, left)
        total, products = zero(), zero()
        for p in range(pixels):
            value = load_first(grad, p * channels + c, left)
            centred = load_first(term, p * channels + c, left) - mean
            total, products = total + value, fma(value, centred, products)
        store_first(out, c, left, total)
        store_first(out, channels + c, left, products)


@serial
def image_term_grad(
    out: int, step: int, grad: int, term: int, weights: int, line: int, pixels: int, channels: int
) -> None:
    """`out` has `step` floats a pixel."""
    for p in range(pixels):
        for c in range(0, channels, LANES):
            left, index = channels - c, p * channels + c
            slope, offset = load_first(line, c, left), load_first(line, channels + c, left)
            value = fma(slope, load_first(term, index, left), offset)
            value = fma(load_first(weights, c, left), load_first(grad, index, left), value)
            store_first(out, p * step + c, left, value)


@serial
def _add_image(out: int, term: int, weights: int, bias: int, pixels: int, channels: int) -> None:
    """Add to `bias` if there is one, else to what `out` holds."""
    for p in range(pixels):
        for c in range(0, channels, LANES):
            left, index = channels - c, p * channels + c
            start = load_first(bias, c, left) if bias else load_first(out, index, left)
            value = fma(load_first(weights, c, left), load_first(term, index, left), start)
            store_first(out, index, left, value)


@parallel
def _moments(out: int, terms: Any, shape: Any) -> None:
    batch, pixels, channels = shape
    for b in prange(batch):
        for k in range(len(terms)):
            row = at(out, (k * batch + b) * 2 * channels)
            image_moments(row, at(terms[k], b * pixels * channels), pixels, channels)


@parallel
def _weighted_sum(out: int, terms: Any, weights: int, bias: int, shape: Any) -> None:
    batch, pixels, channels = shape
    for b in prange(batch):
        image = b * pixels * channels
        for k in range(len(terms)):
            factors = at(weights, (k * batch + b) * channels)
            start = 0 if k else at(bias, b * channels)
            _add_image(at(out, image), at(terms[k], image), factors, start, pixels, channels)


@parallel
def _dots(out: int, grad: int, terms: Any, means: int, shape: Any) -> None:
    batch, pixels, channels = shape
    for b in prange(batch):
        image = b * pixels * channels
        for k in range(len(terms)):
            row, mean = at(out, (k * batch + b) * 2 * channels), at(means, k * channels)
            image_dots(row, at(grad, image), at(terms[k], image), mean, pixels, channels)


@parallel
def _term_grads(outs: Any, grad: int, terms: Any, weights: int, line: int, shape: Any) -> None:
    batch, pixels, channels = shape
    for b in prange(batch):
        image = b * pixels * channels
        for k in range(len(terms)):
            image_term_grad(
                at(outs[k], image),
                channels,
                at(grad, image),
                at(terms[k], image),
                at(weights, (k * batch + b) * channels),
                at(line, k * 2 * channels),
                pixels,
                channels,
            )
