"""Batch norm's per-channel arithmetic. As tensor operations it would outlast a small layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bayesnas.kernels.cpu.launch import pointer
from bayesnas.kernels.cpu.simd import at, floats, serial
from bayesnas.kernels.norms import check_count, running, track, uses_batch

# The rows of a norm's table. `_SHARE` is one over the values in a batch statistic, or else zero.
SCALE, SHIFT, MEAN, BIAS, _INVERSE_STD, _SHARE, _UNBIASED, _ROWS = range(8)


def norm_tables(
    norms: Sequence[nn.BatchNorm2d | None], moments: Sequence[Tensor | None], like: Tensor
) -> Tensor:
    """Do what calling each norm on a tensor shaped `like` would, short of normalising it.

    `moments` holds each image's mean and variance, `[batch, 2, channel]`, for the norms that
    use the batch's statistics. The result is `[norm, row, channel]`.
    """
    batch, channels = like.shape[:2]
    count, tables = like.numel() // channels, like.new_empty(len(norms), _ROWS, channels)
    measured = []
    for norm, images, table in zip(norms, moments, tables.unbind(), strict=True):
        mean = variance = batched = None
        if uses_batch(norm):
            check_count(count)
            batched = images
            measured.append((norm, table[MEAN], table[_UNBIASED]))
        elif norm is not None:
            mean, variance, _ = running(norm)
        given = (mean, variance, norm.weight, norm.bias) if norm is not None else (None,) * 4
        if any(x is not None and not _is_row(x, table) for x in given):
            raise ValueError(f"{norm} needs {channels} float32 channels on the CPU")
        inputs, eps = tuple(map(pointer, (batched, *given))), 0 if norm is None else norm.eps
        _fill(table.data_ptr(), inputs, float(eps), batch, count, channels)
    track(measured)
    return tables


def norm_grads(tables: Tensor, dots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From `[norm, 2, channel]` sums of `grad` and `grad * (y - mean)`, return the gradients of
    the weights and biases, and the line in `y` that the statistics add.
    """
    weight_grads, lines = dots.new_empty(dots.shape[::2]), torch.empty_like(dots)
    _lines(*map(pointer, (weight_grads, lines, tables, dots)), *weight_grads.shape)
    return weight_grads, dots[:, 0], lines


def _is_row(x: Tensor, table: Tensor) -> bool:
    return x.dtype == table.dtype and x.is_cpu and x.is_contiguous() and x.shape == table.shape[1:]


@serial
def _pooled(moments: int, batch: int, channels: int) -> Any:
    """The batch's means and variances, from those of its images."""
    mean, variance = np.zeros(channels), np.zeros(channels)
    for b in range(batch):
        own = floats(at(moments, 2 * b * channels))
        for c in range(channels):
            mean[c] += own[c]
    mean /= batch
    for b in range(batch):
        own = floats(at(moments, 2 * b * channels))
        for c in range(channels):
            variance[c] += (own[c] - mean[c]) ** 2 + own[channels + c]
    return mean, variance / batch


@serial
def _fill(table: int, inputs: Any, eps: float, batch: int, count: int, channels: int) -> None:
    moments, stored_mean, stored_variance, weights, biases = inputs
    mean, variance = np.zeros(channels), np.ones(channels)
    if moments:
        mean, variance = _pooled(moments, batch, channels)
    for c in range(channels):
        if stored_mean:
            mean[c], variance[c] = floats(stored_mean)[c], floats(stored_variance)[c]
        inverse_std, bias = (variance[c] + eps) ** -0.5, floats(biases)[c] if biases else 0.0
        scale, out = inverse_std * (floats(weights)[c] if weights else 1.0), floats(at(table, c))
        out[SCALE * channels], out[SHIFT * channels] = scale, bias - mean[c] * scale
        out[MEAN * channels], out[BIAS * channels] = mean[c], bias
        out[_INVERSE_STD * channels] = inverse_std
        out[_SHARE * channels] = 1 / count if moments else 0
        out[_UNBIASED * channels] = variance[c] * count / (count - 1)


@serial
def _lines(grads: int, lines: int, tables: int, dots: int, norms: int, channels: int) -> None:
    for k in range(norms):
        for c in range(channels):
            table, pair = floats(at(tables, k * _ROWS * channels + c)), 2 * k * channels + c
            inverse_std = table[_INVERSE_STD * channels]
            floats(grads)[k * channels + c] = grad = floats(dots)[pair + channels] * inverse_std
            step = -table[SCALE * channels] * table[_SHARE * channels]
            floats(lines)[pair] = slope = step * grad * inverse_std
            floats(lines)[pair + channels] = (
                step * floats(dots)[pair] - slope * table[MEAN * channels]
            )
