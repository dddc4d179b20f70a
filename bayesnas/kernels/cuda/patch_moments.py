# mypy: allow-untyped-defs
"""The sums behind a convolution's Kronecker factor. Patches are read from the input where they lie.

Within a kernel the channels vary fastest, as they do in memory; results have the taps fastest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bayesnas.kernels.cuda.curvature_tiles import (
    DOT_MINIMUM,
    block_size,
    dot_precision,
    split_count,
)

ROWS = tl.constexpr(16)  # that a program holds at a time; more would spill its registers
# A cut changes these, and should not make Triton compile again.
_SIZES = ["count", "run", "image", "positions", "groups", "channels", "first", "width", "tiles"]


@triton.jit(do_not_specialize=_SIZES)
def patch_sums_kernel(
    out,
    pixels,
    places,
    rows,
    weights,
    centre,
    count,
    run,
    image,
    positions,
    groups,
    channels,
    tiles,
    TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program sums some columns of one group over a `run` of the rows."""
    program, width = tl.program_id(0), channels * TAPS
    tile, group, split = program % tiles, program // tiles % groups, program // (tiles * groups)
    column, exists = _columns(tile, width, TAPS, COLUMNS)
    middle = tl.load(centre + group * width + column, mask=exists, other=0.0)
    source, step = pixels + group * channels, groups * channels
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(split * run, tl.minimum(split * run + run, count), ROWS):
        weight, taps, sample = _rows(places, rows, weights, start, count, image, positions, TAPS)
        total += weight * (_values(source, step, taps, sample, column, exists, TAPS) - middle)
    place = out + (split * groups + group) * width + column
    tl.store(place, tl.sum(total, 0, keep_dims=True), mask=exists)


@triton.jit(do_not_specialize=_SIZES)
def patch_products_kernel(
    out,
    pixels,
    places,
    rows,
    weights,
    centre,
    count,
    run,
    image,
    positions,
    groups,
    channels,
    first,
    width,
    tiles,
    TAPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A program adds to one tile, for the `width` columns from `first` on. Each pair of columns is
    computed once, and goes to its place below the diagonal.
    """
    program = tl.program_id(0)
    across, down, matrix = program % tiles, program // tiles % tiles, program // (tiles * tiles)
    if across <= down:
        group, split = matrix % groups, matrix // groups
        i, has_i = _columns(down, width, TAPS, COLUMNS)
        j, has_j = _columns(across, width, TAPS, COLUMNS)
        middles = centre + group * channels * TAPS + first
        middle_i = tl.load(middles + i, mask=has_i, other=0.0)
        middle_j = tl.load(middles + j, mask=has_j, other=0.0)
        source, step = pixels + group * channels + first // TAPS, groups * channels
        total = tl.zeros((COLUMNS, COLUMNS), tl.float32)
        for start in range(split * run, tl.minimum(split * run + run, count), ROWS):
            weight, taps, sample = _rows(
                places, rows, weights, start, count, image, positions, TAPS
            )
            left = weight * (_values(source, step, taps, sample, i, has_i, TAPS) - middle_i)
            right = _values(source, step, taps, sample, j, has_j, TAPS) - middle_j
            total = tl.dot(tl.trans(left), right, total, input_precision=PRECISION)
        i = tl.trans(i)
        own = tl.trans(has_i) & has_j & ((across < down) | (i >= j))
        place = out + (matrix.to(tl.int64) * width + tl.maximum(i, j)) * width + tl.minimum(i, j)
        tl.store(place, tl.load(place, mask=own, other=0.0) + total, mask=own)


@triton.jit
def _columns(tile, width, TAPS: tl.constexpr, COLUMNS: tl.constexpr):
    """Their numbers in the result, and which exist."""
    own, channels = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :], width // TAPS
    return own % channels * TAPS + own // channels, own < width


@triton.jit
def _rows(places, rows, weights, start, count, image, positions, TAPS: tl.constexpr):
    """Each one's weight, its line of `places` and its sample's first pixel. Past the end, the last
    row comes again with a weight of zero.
    """
    index = start + tl.arange(0, ROWS)[:, None]
    row = tl.load(rows + tl.minimum(index, count - 1))
    weight = tl.load(weights + index, mask=index < count, other=0.0)
    return weight, places + row % positions * TAPS, (row // positions).to(tl.int64) * image


@triton.jit
def _values(source, step, taps, sample, column, exists, TAPS: tl.constexpr):
    pixel = tl.load(taps + column % TAPS)
    place = source + (sample + pixel) * step + column // TAPS
    return tl.load(place, mask=exists & (pixel >= 0), other=0.0).to(tl.float32)


def sums(pixels: Tensor, places: Tensor, rows: Tensor, weights: Tensor, centre: Tensor) -> Tensor:
    groups, _, width = centre.shape
    columns = block_size(width, DOT_MINIMUM, 64)
    tiles = triton.cdiv(width, columns)
    splits, given = _split(groups * tiles, pixels, places, rows, weights, centre)
    parts = centre.new_empty(splits, *centre.shape)
    with torch.cuda.device_of(pixels):
        patch_sums_kernel[(splits * groups * tiles,)](
            parts, *given, tiles, places.shape[1], columns
        )
    return parts.sum(0)


def add_products(
    lower: Tensor,
    first: int,
    pixels: Tensor,
    places: Tensor,
    rows: Tensor,
    weights: Tensor,
    centre: Tensor,
) -> None:
    groups, width, _ = lower.shape
    columns = block_size(width, DOT_MINIMUM, 64)
    tiles = triton.cdiv(width, columns)
    splits, given = _split(groups * tiles * (tiles + 1) // 2, pixels, places, rows, weights, centre)
    parts = lower if splits == 1 else lower.new_zeros(splits, *lower.shape)
    with torch.cuda.device_of(pixels):
        patch_products_kernel[(splits * groups * tiles**2,)](
            parts, *given, first, width, tiles, places.shape[1], columns, dot_precision()
        )
    if splits > 1:
        lower += parts.sum(0)


def _split(
    tiles: int, pixels: Tensor, places: Tensor, rows: Tensor, weights: Tensor, centre: Tensor
) -> tuple[int, tuple[Tensor | int, ...]]:
    """Into how many runs the rows go, and the arguments that both kernels take."""
    splits = split_count(tiles, triton.cdiv(len(rows), 8 * ROWS.value))
    run = triton.cdiv(len(rows), splits * ROWS.value) * ROWS.value
    samples, image, groups, channels = pixels.shape
    rows = rows.int() if samples * len(places) < 2**31 else rows  # 64-bit division is emulated
    tensors = (x.contiguous() for x in (pixels, places.int(), rows, weights, centre))
    return splits, (*tensors, len(rows), run, image, len(places), groups, channels)
