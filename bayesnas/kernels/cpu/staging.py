"""Moving weights and one image between tensors and the scratch buffers of `tiles`."""

from typing import Any

import numpy as np

from bayesnas.kernels.cpu.simd import (
    LANES,
    at,
    floats,
    fma,
    if_greater,
    load,
    load_first,
    serial,
    splat,
    store,
    store_first,
    zero,
)
from bayesnas.kernels.cpu.tiles import (
    Window,
    address,
    output_size,
    padded_layout,
    round_up,
    scratch,
)


@serial
def pack(weights: int, rows: int, columns: int, steps: Any) -> Any:
    """Copy a strided matrix into rows of whole vectors."""
    width = round_up(columns, LANES)
    packed = scratch(rows * width)
    if weights:
        for row in range(rows):
            for column in range(columns):
                packed[row * width + column] = floats(weights)[row * steps[0] + column * steps[1]]
    return packed


@serial
def summed(shares: Any) -> int:
    """The address of the first worker's share, to which the others' are added."""
    total = shares[0]
    for share in range(1, len(shares)):
        for index in range(len(total)):
            total[index] += shares[share, index]
    return address(total)


@serial
def unpack_taps(out: int, packed: int, taps: int, channels: int) -> None:
    for tap in range(taps):
        row = floats(at(packed, tap * round_up(channels, LANES)))
        for channel in range(channels):
            floats(out)[channel * taps + tap] = row[channel]


@serial
def activate(padded: int, image: int, affine: int, window: Window, relu: int) -> None:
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
def copy_image(out: int, out_steps: Any, source: int, steps: Any, size: Any, channels: int) -> None:
    """Copy an image between two layouts, each given as floats a row and floats a pixel."""
    for y in range(size[0]):
        for x in range(size[1]):
            for c in range(0, channels, LANES):
                value = load_first(source, y * steps[0] + x * steps[1] + c, channels - c)
                store_first(out, y * out_steps[0] + x * out_steps[1] + c, channels - c, value)


@serial
def mask(out: int, grad: int, padded: int, window: Window, add: bool, relu: int) -> None:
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
def gather(patches: int, step: int, padded: int, window: Window, taps: Any) -> None:
    """Write each window's values, as `[tap, channel]`, in a row of `step` floats."""
    pixel, row, _, _ = padded_layout(window)
    height, width = output_size(window)
    for y in range(height):
        for x in range(width):
            corner = at(padded, window.stride * (y * row + x * pixel))
            for tap in range(window.rows * window.kernel):
                # The zeros that end a tap's last vector are overwritten by the next tap.
                target = at(patches, (y * width + x) * step + tap * window.channels)
                for c in range(0, pixel, LANES):
                    store(target, c, load(corner, taps[tap] + c))


@serial
def scatter(padded: int, patches: int, step: int, window: Window, taps: Any) -> None:
    """Add the transpose of `gather`."""
    pixel, row, _, _ = padded_layout(window)
    height, width = output_size(window)
    for y in range(height):
        for x in range(width):
            corner = at(padded, window.stride * (y * row + x * pixel))
            for tap in range(window.rows * window.kernel):
                source = at(patches, (y * width + x) * step + tap * window.channels)
                for c in range(0, pixel, LANES):
                    value = load_first(source, c, window.channels - c)
                    store(corner, taps[tap] + c, value + load(corner, taps[tap] + c))
