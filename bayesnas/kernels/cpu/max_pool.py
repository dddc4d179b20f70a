"""A 3x3 max pool that stores no indices: the backward pass finds the maxima again."""

from typing import Any

import torch
from numba import prange
from torch import Tensor
from torch.autograd.function import once_differentiable

from bayesnas.kernels.cpu.launch import empty_images, workers
from bayesnas.kernels.cpu.simd import (
    LANES,
    at,
    if_greater,
    load_first,
    maximum,
    parallel,
    serial,
    store_first,
    zero,
)


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stride: int) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        batch, channels, height, width = x.shape
        y = empty_images(batch, channels, -(-height // stride), -(-width // stride))
        ctx.geometry = height, width, *y.shape[2:], channels, stride
        ctx.save_for_backward(x, y)
        workers(batch)
        _pool(x.data_ptr(), y.data_ptr(), 0, 0, batch, ctx.geometry)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, y = ctx.saved_tensors
        grad, x_grad = grad.contiguous(memory_format=torch.channels_last), torch.zeros_like(x)
        workers(len(x))
        _pool(x.data_ptr(), y.data_ptr(), x_grad.data_ptr(), grad.data_ptr(), len(x), ctx.geometry)
        return x_grad, None


@serial
def _window(row: int, column: int, geometry: Any) -> Any:
    """The window's indices, row by row. Those past a border repeat the one inside it."""
    height, width, _, _, channels, stride = geometry
    y, x, line = row * stride, column * stride, width * channels
    a, b, c = max(y - 1, 0) * line, y * line, min(y + 1, height - 1) * line
    i, j, k = max(x - 1, 0) * channels, x * channels, min(x + 1, width - 1) * channels
    return a + i, a + j, a + k, b + i, b + j, b + k, c + i, c + j, c + k


@serial
def _pool_image(x: int, y: int, x_grad: int, y_grad: int, backward: bool, geometry: Any) -> None:
    _, _, rows, columns, channels, _ = geometry
    for row in range(rows):
        for column in range(columns):
            window = _window(row, column, geometry)
            for c in range(0, channels, LANES):
                left, index = channels - c, (row * columns + column) * channels + c
                if backward:
                    best, owed = load_first(y, index, left), load_first(y_grad, index, left)
                    # As in PyTorch, the first of several equal maxima takes it all.
                    for tap in range(9):
                        place = window[tap] + c
                        share = if_greater(best, load_first(x, place, left), zero(), owed)
                        store_first(x_grad, place, left, load_first(x_grad, place, left) + share)
                        owed = owed - share
                else:
                    best = load_first(x, window[0] + c, left)
                    for tap in range(1, 9):
                        best = maximum(best, load_first(x, window[tap] + c, left))
                    store_first(y, index, left, best)


@parallel
def _pool(x: int, y: int, x_grad: int, y_grad: int, batch: int, geometry: Any) -> None:
    height, width, rows, columns, channels, _ = geometry
    for b in prange(batch):
        i, o = b * height * width * channels, b * rows * columns * channels
        _pool_image(at(x, i), at(y, o), at(x_grad, i), at(y_grad, o), y_grad != 0, geometry)
