"""One-dimensional convolutions with long kernels, as products of Fourier coefficients.

The signal is cut into overlapping blocks of twice the kernel's length. Each block then takes about
3 multiplications an output, in place of one for every tap. The transforms are matrix products
too, so they follow autocast. Only then is this form used: in float32 its larger buffers cost all
that it saves.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Below these, the transforms cost more than they save.
LEAST_TAPS = 8
LEAST_CHANNELS = 32
LEAST_LENGTH, LEAST_POSITIONS = 8, 128  # of the output: in a sample, and in the batch
MOST_TAPS = 64  # their cost grows with the kernel's length


def long_conv1d(x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
    """`conv1d` without a bias, dilation or groups."""
    length, taps = _length(x, weight, stride, padding), -(-weight.shape[2] // stride)
    blocks = -(-length // (taps + 1))
    x = _phases(x, stride, padding, (blocks + 1) * (taps + 1))
    weight = _phases(weight, stride, 0, taps)
    (samples, channels, _), filters = x.shape, len(weight)
    of_block, of_kernel, back = (matrix.to(weight) for matrix in _transforms(taps))

    x = x.view(samples, channels, blocks + 1, taps + 1).transpose(0, 1)
    x = torch.cat([x[:, :, :-1], x[:, :, 1:, : taps - 1]], 3)
    signal = (of_block @ x.reshape(-1, 2 * taps).t()).view(-1, channels, samples * blocks)
    kernel = (of_kernel @ weight.reshape(-1, taps).t()).view(-1, filters, channels)
    outputs = ((kernel @ signal).flatten(1).t() @ back).view(filters, samples, -1)
    return outputs[..., :length].transpose(0, 1).contiguous()


def _length(x: Tensor, weight: Tensor, stride: int, padding: int) -> int:
    return (x.shape[2] + 2 * padding - weight.shape[2]) // stride + 1


def _phases(x: Tensor, stride: int, before: int, length: int) -> Tensor:
    """Make each phase of the stride a channel of `length` values, so that the stride becomes 1."""
    if (after := length * stride - before - x.shape[2]) or before:
        x = functional.pad(x, (before, after))
    return x.unflatten(2, (length, stride)).transpose(2, 3).flatten(1, 2).contiguous()


@cache
def _transforms(taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Of a block, of a kernel, and back. A complex product takes three real ones."""
    time = torch.arange(2 * taps, dtype=torch.float64, device="cpu")
    angles = math.pi / taps * time[1:taps, None] * time
    cos, sin = angles.cos(), angles.sin()
    real = torch.stack([torch.ones_like(time), (-1) ** time])
    return (
        torch.cat([real, cos, sin, cos - sin]),
        torch.cat([real, cos, sin, cos + sin])[:, :taps].contiguous(),
        torch.cat([real / 2, cos + sin, cos - sin, -sin])[:, : taps + 1] / taps,
    )


def gains(weight: Tensor, stride: int = 1) -> bool:
    return (
        weight.dim() == 3
        and weight.device.type == "cpu"
        and min(weight.shape[:2]) >= LEAST_CHANNELS
        and LEAST_TAPS * stride <= weight.shape[2] <= MOST_TAPS
    )


def where_faster(
    conv1d: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """`conv1d`, through Fourier coefficients under autocast if the sizes are those that gain."""
    step, pad, gap = (
        v[0] if isinstance(v, tuple | list) else v for v in (stride, padding, dilation)
    )
    plain = x.dim() == 3 and gap == groups == 1 and not isinstance(pad, str)
    if plain and gains(weight, step) and torch.is_autocast_enabled("cpu"):
        length = _length(x, weight, step, pad)
        if length >= LEAST_LENGTH and len(x) * length >= LEAST_POSITIONS:
            outputs = long_conv1d(x, weight, step, pad)
            return outputs if bias is None else outputs + bias[:, None].to(outputs)
    return conv1d(x, weight, bias, stride, padding, dilation, groups)
