# mypy: allow-untyped-defs
"""The weight side of the conv and FC rule: `sum(h a^2)`, or `sum(v a)^2` summed over samples.

Patches are read from the input where they lie, and no sample's gradient is ever written out.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from bayesnas.kernels.cuda.curvature_tiles import (
    DOT_MINIMUM,
    block_size,
    dot_precision,
    fills_a_dot,
    index_type,
    load_pixels,
    pixel_of,
    split_count,
)


@triton.jit
def weight_curvature_kernel(
    partial_sums,
    signal,
    inputs,
    signal_strides,
    input_strides,
    output_size,
    input_size,
    stride,
    padding,
    dilation,
    pixels,
    run_length,
    runs_a_split,
    tiles,
    TAPS_Y: tl.constexpr,
    TAPS_X: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_INPUTS: tl.constexpr,
    GROUP_OUTPUTS: tl.constexpr,
    PER_SAMPLE: tl.constexpr,
    DOT: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program sums a tile of weights over some runs of output pixels.

    With `PER_SAMPLE` a run is a sample, and its sum is squared. With `DOT` the tile is outputs by
    patch entries in one group; without, it is a row of single weights from any groups.
    """
    patch: tl.constexpr = GROUP_INPUTS * TAPS_Y * TAPS_X
    outputs: tl.constexpr = GROUPS * GROUP_OUTPUTS
    program = tl.program_id(0).to(INDEX)
    split, tile = program // tiles, program % tiles
    if DOT:
        column_tiles: tl.constexpr = (patch + COLUMNS - 1) // COLUMNS
        output_tiles: tl.constexpr = (GROUP_OUTPUTS + OUTPUTS - 1) // OUTPUTS
        group = tile // (column_tiles * output_tiles)
        in_group = tile // column_tiles % output_tiles * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
        output, has_output = group * GROUP_OUTPUTS + in_group, in_group < GROUP_OUTPUTS
        entry = tile % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    else:
        flat = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        output, entry = flat % outputs, flat // outputs
        group, has_output = output // GROUP_OUTPUTS, entry < patch
    has_entry = entry < patch
    # Channels vary fastest in a patch, as they do in channels-last memory.
    tap, channel = entry // GROUP_INPUTS, group * GROUP_INPUTS + entry % GROUP_INPUTS
    shift_y = tap // TAPS_X * dilation[0] - padding[0]
    shift_x = tap % TAPS_X * dilation[1] - padding[1]

    total = tl.zeros((OUTPUTS, COLUMNS), tl.float32)
    for run in range(runs_a_split):
        first = (split * runs_a_split + run) * run_length
        sums = tl.zeros((OUTPUTS if DOT else ROWS, COLUMNS), tl.float32)
        for start in range(0, run_length, ROWS):
            step = start + tl.arange(0, ROWS)[:, None]
            has_row = (step < run_length) & (first + step < pixels)
            sample, y, x = pixel_of(first + step, output_size[0], output_size[1])
            in_y, in_x = y * stride[0] + shift_y, x * stride[1] + shift_x
            right = load_pixels(
                inputs, input_strides, input_size, sample, channel, in_y, in_x, has_row & has_entry
            )
            if not PER_SAMPLE:
                right *= right
            if DOT:
                sample, y, x = tl.trans(sample), tl.trans(y), tl.trans(x)
                has_row = tl.trans(has_row)
            left = load_pixels(
                signal, signal_strides, output_size, sample, output, y, x, has_row & has_output
            )
            if DOT:
                sums = tl.dot(left, right, sums, input_precision=PRECISION)
            else:
                sums += left * right
        run_sum = sums if DOT else tl.sum(sums, 0, keep_dims=True)
        total += run_sum * run_sum if PER_SAMPLE else run_sum

    offset = (split * outputs + output) * patch + entry % GROUP_INPUTS * (TAPS_Y * TAPS_X) + tap
    tl.store(partial_sums + offset, total, mask=has_output & has_entry)


def launch(
    signal: Tensor,
    inputs: Tensor,
    shape: Sequence[int],
    spacing: Sequence[int],
    groups: int,
    per_sample: bool,
) -> Tensor:
    """`spacing` is the stride, the padding and the dilation, each for y and x."""
    outputs, group_inputs, taps_y, taps_x = shape
    group_outputs, patch = outputs // groups, group_inputs * taps_y * taps_x
    samples, _, height, width = signal.shape
    pixels = samples * height * width
    dot = fills_a_dot(patch, group_outputs)
    if dot:
        output_block = block_size(group_outputs, DOT_MINIMUM, 64)
        columns = block_size(patch, DOT_MINIMUM, 64)
        tiles = groups * triton.cdiv(group_outputs, output_block) * triton.cdiv(patch, columns)
    else:
        output_block, columns = 1, block_size(outputs * patch, 1, 64)
        tiles = triton.cdiv(outputs * patch, columns)
    rows = block_size(height * width if per_sample else pixels, DOT_MINIMUM, 32)
    if per_sample:
        splits = split_count(tiles, samples)
        run_length, runs_a_split = height * width, triton.cdiv(samples, splits)
    else:
        splits = split_count(tiles, triton.cdiv(pixels, 8 * rows))
        run_length, runs_a_split = triton.cdiv(pixels, splits * rows) * rows, 1

    partial_sums = signal.new_empty(splits, *shape, dtype=torch.float32)
    with torch.cuda.device_of(signal):
        weight_curvature_kernel[(tiles * splits,)](
            partial_sums,
            signal,
            inputs,
            signal.stride(),
            inputs.stride(),
            (height, width),
            tuple(inputs.shape[2:]),
            tuple(spacing[:2]),
            tuple(spacing[2:4]),
            tuple(spacing[4:]),
            pixels,
            run_length,
            runs_a_split,
            tiles,
            TAPS_Y=taps_y,
            TAPS_X=taps_x,
            GROUPS=groups,
            GROUP_INPUTS=group_inputs,
            GROUP_OUTPUTS=group_outputs,
            PER_SAMPLE=per_sample,
            DOT=dot,
            PRECISION=dot_precision(),
            INDEX=index_type(partial_sums, signal, inputs),
            OUTPUTS=output_block,
            COLUMNS=columns,
            ROWS=rows,
        )
    return partial_sums.sum(0) if splits > 1 else partial_sums[0]
