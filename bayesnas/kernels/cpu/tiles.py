"""Register-blocked loops over one image's scratch buffers.

A scratch buffer is channels-last, with its channels padded to whole vectors. Loops work on
`ROWS` pixels at a time and may run past the last one, so each buffer ends in some slack.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from bayesnas.kernels.cpu.simd import (
    LANES,
    ROWS,
    TAPS,
    TILE_VECTORS,
    add_rows,
    add_scalar_rows,
    add_taps,
    at,
    inlined,
    load,
    multiples,
    serial,
    store,
    zero_rows,
    zero_taps,
)


class Window(NamedTuple):
    """A window of `rows` by `kernel` taps that slides over zero-padded images."""

    height: int
    width: int
    channels: int
    kernel: int
    stride: int
    dilation: int
    rows: int


@serial
def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


@serial
def output_size(window: Window) -> tuple[int, int]:
    return (window.height - 1) // window.stride + 1, (window.width - 1) // window.stride + 1


@serial
def padded_layout(window: Window) -> tuple[int, int, int, int]:
    """In floats: a pixel, a row, the offset of the first real pixel, and the whole buffer."""
    margin = window.dilation * (window.kernel // 2)
    pixel = round_up(window.channels, LANES)
    row = (window.width + 2 * margin) * pixel
    above = window.dilation * (window.rows // 2)
    size = (window.height + 2 * above) * row + ROWS * window.stride * pixel
    return pixel, row, above * row + margin * pixel, size


@serial
def tap_offsets(window: Window) -> Any:
    """Each tap's distance from the window's corner, then zeros up to a whole tile."""
    pixel, row, _, _ = padded_layout(window)
    offsets = np.zeros(round_up(window.rows * window.kernel, TAPS), np.int64)
    for tap in range(window.rows * window.kernel):
        offsets[tap] = window.dilation * (tap // window.kernel * row + tap % window.kernel * pixel)
    return offsets


@serial
def scratch(size: int) -> Any:
    """Zeros that start on a cache line."""
    memory = np.zeros(size + 16, np.float32)
    start = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[start : start + size]


@serial
def address(array: Any) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@inlined
def _put(out: int, sums: Any, columns: int, add: bool) -> None:
    for i in range(ROWS):
        store(out, i * columns, sums[i] + load(out, i * columns) if add else sums[i])


@inlined
def _product_tile(
    out: int, left: int, right: int, depth: int, columns: int, steps: Any, add: bool, vectors: int
) -> None:
    """`ROWS` rows of one or two `vectors`, which share each value of `left` that is loaded."""
    offsets = multiples(steps[0])
    first, second = zero_rows(), zero_rows()
    for k in range(depth):
        scalars, row = at(left, k * steps[1]), at(right, k * columns)
        first = add_scalar_rows(first, scalars, offsets, load(row, 0))
        if vectors > 1:
            second = add_scalar_rows(second, scalars, offsets, load(row, LANES))
    _put(out, first, columns, add)
    if vectors > 1:
        _put(at(out, LANES), second, columns, add)


@serial
def matmul(
    out: int, left: int, right: int, rows: int, depth: int, columns: int, steps: Any, add: bool
) -> None:
    """`out = left @ right`, or `+=`. `steps` are the strides of `left`; the others are dense."""
    for row in range(0, rows, ROWS):
        scalars = at(left, row * steps[0])
        for column in range(0, columns, TILE_VECTORS * LANES):
            corner, weights = at(out, row * columns + column), at(right, column)
            # Each constant gets a loop of its own, with every sum in a register.
            if TILE_VECTORS == 2 and column + LANES < columns:
                _product_tile(corner, scalars, weights, depth, columns, steps, add, 2)
            else:
                _product_tile(corner, scalars, weights, depth, columns, steps, add, 1)


@serial
def depthwise(out: int, padded: int, weights: int, window: Window, taps: Any) -> None:
    """Convolve each channel of a padded image with `weights[tap, channel]`."""
    pixel, row, _, _ = padded_layout(window)
    height, width = output_size(window)
    offsets = multiples(window.stride * pixel)
    for y in range(height):
        for x in range(0, width, ROWS):
            for c in range(0, pixel, LANES):
                corner = at(padded, window.stride * (y * row + x * pixel) + c)
                sums = zero_rows()
                for tap in range(window.rows * window.kernel):
                    weight = load(weights, tap * pixel + c)
                    sums = add_rows(sums, at(corner, taps[tap]), offsets, weight)
                # What runs past this row's end is overwritten by the next row.
                for i in range(ROWS):
                    store(out, (y * width + x + i) * pixel + c, sums[i])


@serial
def depthwise_weight_grad(out: int, padded: int, grad: int, window: Window, taps: Any) -> None:
    """Add one image's share to `out[tap, channel]`."""
    pixel, row, _, _ = padded_layout(window)
    height, width = output_size(window)
    for c in range(0, pixel, LANES):
        for first in range(0, len(taps), TAPS):
            offsets: Any = to_fixed_tuple(taps[first:], TAPS)  # type: ignore[call-arg]
            sums = zero_taps()
            for y in range(height):
                for x in range(width):
                    corner = at(padded, window.stride * (y * row + x * pixel) + c)
                    sums = add_taps(sums, corner, offsets, load(grad, (y * width + x) * pixel + c))
            for i in range(TAPS):
                index = (first + i) * pixel + c
                store(out, index, load(out, index) + sums[i])
