# mypy: allow-untyped-defs
"""What the curvature kernels share.

Every index derives from the program's number, cast to `index_type`. Grids have one axis, the only
one that may pass 65,535 programs. Nothing is added atomically, so equal inputs give equal bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# The least size of each axis of `tl.dot`.
DOT_MINIMUM = 16
# A reduction is split until there are about this many programs: a few for each multiprocessor.
_PROGRAMS = 512


def block_size(size: int, least: int, most: int) -> int:
    return max(least, min(most, triton.next_power_of_2(size)))


def index_type(*tensors: Tensor) -> tl.dtype:
    """64-bit division is emulated, so it is kept for tensors whose last tiles could need it."""
    extents = (max(x.numel(), x.untyped_storage().nbytes() // x.itemsize) for x in tensors)
    return tl.int64 if max(extents) >= 2**30 else tl.int32


def split_count(tiles: int, pieces: int) -> int:
    """Into how many parts to split a reduction over `pieces` that each of `tiles` must do."""
    return triton.cdiv(pieces, triton.cdiv(pieces, triton.cdiv(_PROGRAMS, tiles)))


def fills_a_dot(inputs: int, outputs: int) -> bool:
    """Whether a group's matrix is large enough for tensor cores. A depthwise one is not."""
    return min(inputs, outputs) >= 2 and inputs * outputs >= 4 * DOT_MINIMUM


def dot_precision() -> str:
    """Three TF32 products keep float32's accuracy. One is used where matmul may use one."""
    if torch.version.hip:  # AMD's compiler has no `tf32x3`
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


@triton.jit
def pixel_of(row, height, width):
    """The sample, y and x of each row in a batch of images."""
    line = row // width
    return line // height, line % height, row % width


@triton.jit
def load_pixels(pointer, strides, size, sample, channel, y, x, mask):
    """Values in float32, and zero outside the image. The indices broadcast together."""
    inside = mask & (y >= 0) & (y < size[0]) & (x >= 0) & (x < size[1])
    offset = sample * strides[0] + y * strides[2] + x * strides[3] + channel * strides[1]
    return tl.load(pointer + offset, mask=inside, other=0.0).to(tl.float32)
