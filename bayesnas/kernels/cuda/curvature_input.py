# mypy: allow-untyped-defs
"""The input side of the conv and FC rule, `(W^2)^T h`, with a ReLU's mask fused in."""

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
)


@triton.jit
def input_curvature_kernel(
    result,
    h,
    inputs,
    weight,
    result_strides,
    h_strides,
    input_strides,
    weight_strides,
    input_size,
    output_size,
    samples,
    padding,
    dilation,
    STRIDE_Y: tl.constexpr,
    STRIDE_X: tl.constexpr,
    TAPS_Y: tl.constexpr,
    TAPS_X: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_INPUTS: tl.constexpr,
    GROUP_OUTPUTS: tl.constexpr,
    MASKED: tl.constexpr,
    DOT: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """A program fills a tile of pixels by channels: of one group if `DOT`, else of many.

    Its pixels share their position modulo the stride, so they meet the same taps, and it skips
    the others.
    """
    span: tl.constexpr = GROUP_INPUTS if DOT else GROUPS * GROUP_INPUTS
    tiles_a_span: tl.constexpr = (span + COLUMNS - 1) // COLUMNS
    column_tiles: tl.constexpr = tiles_a_span * (GROUPS * GROUP_INPUTS // span)
    program = tl.program_id(0).to(INDEX)
    column_tile = program % column_tiles
    phase = program // column_tiles % (STRIDE_Y * STRIDE_X)
    phase_y, phase_x = phase // STRIDE_X, phase % STRIDE_X
    row_tile = program // (column_tiles * STRIDE_Y * STRIDE_X)

    row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    sample, coarse_y, coarse_x = pixel_of(
        row, (input_size[0] + STRIDE_Y - 1) // STRIDE_Y, (input_size[1] + STRIDE_X - 1) // STRIDE_X
    )
    y, x = coarse_y * STRIDE_Y + phase_y, coarse_x * STRIDE_X + phase_x
    has_row = (sample < samples) & (y < input_size[0]) & (x < input_size[1])
    span_index = column_tile // tiles_a_span
    column = (column_tile % tiles_a_span) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_column = column < span
    channel = span_index * span + column

    # Offsets stay one row or one column until a load, as whole tiles of them fill the registers.
    if DOT:
        depth = tl.arange(0, DEPTH)[None, :]
        first_output, weight_column = span_index * GROUP_OUTPUTS + depth, column
    else:
        first_output, weight_column = column // GROUP_INPUTS * GROUP_OUTPUTS, column % GROUP_INPUTS
    first_pixels = h + sample * h_strides[0]
    first_taps = weight + weight_column * weight_strides[1]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap_y in range(TAPS_Y):
        shift_y = phase_y + padding[0] - tap_y * dilation[0]
        if shift_y % STRIDE_Y == 0:
            out_y = coarse_y + shift_y // STRIDE_Y
            has_y = has_row & (out_y >= 0) & (out_y < output_size[0])
            line = first_pixels + out_y * h_strides[2]
            line_taps = first_taps + tap_y * weight_strides[2]
            for tap_x in range(TAPS_X):
                shift_x = phase_x + padding[1] - tap_x * dilation[1]
                if shift_x % STRIDE_X == 0:
                    out_x = coarse_x + shift_x // STRIDE_X
                    has_pixel = has_y & (out_x >= 0) & (out_x < output_size[1])
                    pixels = line + out_x * h_strides[3]
                    taps = line_taps + tap_x * weight_strides[3]
                    for start in range(0, GROUP_OUTPUTS, DEPTH):
                        output = first_output + start
                        if DOT:
                            has_output = depth < GROUP_OUTPUTS - start
                            tap_output, has_tap = (
                                tl.trans(output),
                                tl.trans(has_output) & has_column,
                            )
                        else:
                            has_output, tap_output, has_tap = has_column, output, has_column
                        left = tl.load(pixels + output * h_strides[1], has_pixel & has_output, 0.0)
                        right = tl.load(taps + tap_output * weight_strides[0], has_tap, 0.0)
                        left, right = left.to(tl.float32), right.to(tl.float32)
                        if DOT:
                            total = tl.dot(left, right * right, total, input_precision=PRECISION)
                        else:
                            total += left * (right * right)

    inside = has_row & has_column
    if MASKED:
        activations = load_pixels(inputs, input_strides, input_size, sample, channel, y, x, inside)
        total = tl.where(activations > 0, total, 0.0)
    offset = sample * result_strides[0] + y * result_strides[2] + x * result_strides[3]
    tl.store(result + offset + channel * result_strides[1], total, mask=inside)


def launch(
    result: Tensor,
    h: Tensor,
    inputs: Tensor,
    weight: Tensor,
    spacing: Sequence[int],
    groups: int,
    masked: bool,
) -> None:
    """Fill `result`. `spacing` is the stride, the padding and the dilation, each for y and x."""
    samples, channels, height, width = inputs.shape
    stride_y, stride_x = spacing[:2]
    group_inputs, group_outputs = channels // groups, len(weight) // groups
    dot = fills_a_dot(group_inputs, group_outputs)
    if dot:
        # So that a tile's row of weights is read in one piece.
        weight = weight.contiguous(memory_format=torch.channels_last)
    span = group_inputs if dot else channels
    pixels = samples * triton.cdiv(height, stride_y) * triton.cdiv(width, stride_x)
    columns = block_size(span, DOT_MINIMUM if dot else 1, 64)
    rows = block_size(pixels, DOT_MINIMUM, 128 if dot else 2048 // columns)
    column_tiles = channels // span * triton.cdiv(span, columns)
    grid = (column_tiles * stride_y * stride_x * triton.cdiv(pixels, rows),)
    with torch.cuda.device_of(h):
        input_curvature_kernel[grid](
            result,
            h,
            inputs,
            weight,
            result.stride(),
            h.stride(),
            inputs.stride(),
            weight.stride(),
            (height, width),
            tuple(h.shape[2:]),
            samples,
            tuple(spacing[2:4]),
            tuple(spacing[4:]),
            STRIDE_Y=stride_y,
            STRIDE_X=stride_x,
            TAPS_Y=weight.shape[2],
            TAPS_X=weight.shape[3],
            GROUPS=groups,
            GROUP_INPUTS=group_inputs,
            GROUP_OUTPUTS=group_outputs,
            MASKED=masked,
            DOT=dot,
            PRECISION=dot_precision(),
            INDEX=index_type(result, h, inputs, weight),
            ROWS=rows,
            COLUMNS=columns,
            DEPTH=block_size(group_outputs, DOT_MINIMUM, 32) if dot else 1,
            num_warps=8 if rows * columns > 4096 else 4,
        )
