# mypy: allow-untyped-defs
"""A gate's curvature, `sum(h a^2)`, in one read of `h` and `a`."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from bayesnas.kernels.cuda.curvature_tiles import block_size, index_type, split_count


@triton.jit
def gate_reduction_kernel(
    partial_sums,
    h,
    activations,
    length,
    kept,
    inner,
    run_length,
    tiles,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Sums contiguous [outer, kept, inner] tensors over a run of the `outer * inner` terms."""
    program = tl.program_id(0).to(INDEX)
    split = program // tiles
    column = program % tiles * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, run_length, ROWS):
        row = split * run_length + start + tl.arange(0, ROWS)[:, None]
        offset = (row // inner * kept + column[None, :]) * inner + row % inner
        inside = (row < length) & (column < kept)[None, :]
        a = tl.load(activations + offset, mask=inside, other=0.0).to(tl.float32)
        sums += tl.load(h + offset, mask=inside, other=0.0).to(tl.float32) * (a * a)
    tl.store(partial_sums + split * kept + column, tl.sum(sums, 0), mask=column < kept)


def launch(h: Tensor, activations: Tensor, shape: Sequence[int]) -> Tensor:
    """`h` and `activations` have one shape, to which a gate of `shape` broadcasts."""
    padded = [1] * (h.ndim - len(shape)) + list(shape)
    # In the order of memory, so that a channels-last tensor is not copied.
    order = sorted(range(h.ndim), key=lambda dim: -activations.stride()[dim])
    varying = [place for place, dim in enumerate(order) if padded[dim] > 1]
    start, stop = (varying[0], varying[-1] + 1) if varying else (0, 0)
    if any(padded[dim] < h.shape[dim] for dim in order[start:stop]):
        order.sort(key=lambda dim: padded[dim] > 1)
        stop = h.ndim
    h, activations = (tensor.permute(order).contiguous() for tensor in (h, activations))
    kept, inner = math.prod(padded), math.prod(h.shape[stop:])
    length = h.numel() // kept

    columns = block_size(kept, 1, 64) if inner == 1 else 1
    rows = block_size(length, 1, 2048 // columns)
    tiles = triton.cdiv(kept, columns)
    splits = split_count(tiles, triton.cdiv(length, 4 * rows))
    run_length = triton.cdiv(length, splits * rows) * rows
    partial_sums = h.new_empty(splits, kept, dtype=torch.float32)
    with torch.cuda.device_of(h):
        gate_reduction_kernel[(tiles * splits,)](
            partial_sums,
            h,
            activations,
            length,
            kept,
            inner,
            run_length,
            tiles,
            index_type(h),
            rows,
            columns,
        )
    sums = (partial_sums.sum(0) if splits > 1 else partial_sums).view([padded[d] for d in order])
    return sums.movedim(list(range(h.ndim)), order).reshape(shape).contiguous()
