# mypy: allow-untyped-defs
"""What the kernels of a node share: each launch works on many images, in tiles of one shape.

Counts and sizes are never constants of a kernel, so a whole search compiles each one once for each
floating type. Images are channels-last; tables, and all arithmetic, are float32 or int32.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from bayesnas.devices import sent

PIXELS, CHANNELS = tl.constexpr(128), tl.constexpr(16)  # of a tile
SLOTS = 16  # lists of tensors are padded to a multiple of it
_SIZES = ["stacked", "count", "gate_step", "grad_step", "weight_count"]
_SIZES += ["batch", "height", "width", "pixels", "packs", "tiles", "channels"]

generic = triton.jit(do_not_specialize=_SIZES)


class Images(NamedTuple):
    """Those in `stack`, `[images, batch, height, width, channels]`, followed by the `others`."""

    stack: Tensor | None
    others: Sequence[Tensor] = ()

    @property
    def stacked(self) -> int:
        return 0 if self.stack is None else len(self.stack)

    @property
    def first(self) -> Tensor:
        return self.others[0] if self.stack is None else self.stack

    @property
    def size(self) -> tuple[int, ...]:
        """The batch, height, width and channels of the first."""
        if self.stack is not None:
            return self.stack.shape[1:]
        batch, channels, height, width = self.others[0].shape
        return batch, height, width, channels

    def arguments(self) -> tuple[Tensor, tuple[Tensor, ...], int]:
        """What `image` takes."""
        spare = -len(self.others) % SLOTS if self.others else SLOTS
        return self.first, (*self.others, *[self.first] * spare), self.stacked


@cache
def table(rows: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Never freed, as a CUDA graph may hold its address."""
    return sent(torch.tensor(rows, dtype=dtype, device="cpu"), device)


def launcher(kernel: Any, programs: int, count: int, channels: int) -> Callable[..., None]:
    """So many `programs` for each block of channels, for each of `count` images.

    The kernel also gets the channels, as packs, which tell the compiler how many to load at once.
    """
    pack, grid = math.gcd(channels, 8), (programs * channel_blocks(channels), count)

    def launch(*arguments: Any) -> None:
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, channels // pack, pack)

    return launch


def channel_blocks(channels: int) -> int:
    return -(-channels // CHANNELS.value)


def tile_count(pixels: int) -> int:
    return -(-pixels // PIXELS.value)


@triton.jit
def own_channels(channels):
    """This program's, and its number among those that have them. Neighbours share cache lines."""
    blocks = tl.cdiv(channels, CHANNELS)
    return tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS), tl.program_id(0) // blocks


@triton.jit
def image(stack, others, stacked, k, b, batch, values):
    """Where sample `b` of image `k` starts, if a sample has so many `values`."""
    chosen = stack + tl.minimum(k, stacked).to(tl.int64) * batch * values
    for slot in tl.static_range(len(others)):
        if k == stacked + slot:
            chosen = others[slot]
    return chosen + b.to(tl.int64) * values


@triton.jit
def tile(start, c, pixels, channels):
    """The offsets in a sample of some pixels and channels, and which of them exist."""
    p = start + tl.arange(0, PIXELS)[:, None]
    return p * channels + c[None, :], (p < pixels) & (c < channels)[None, :]


@triton.jit
def values_at(pointer, inside):
    return tl.load(pointer, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def row(table, index, c, channels):
    return values_at(table + index * channels + c, c < channels)[None, :]
