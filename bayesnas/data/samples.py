"""Bringing samples to a shape and a scale."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.data.dataset import Split
from bayesnas.data.framing import Framing
from bayesnas.data.stream import Stream
from bayesnas.errors import UserError

CHUNK_VALUES = 1 << 20  # converted at a time
MOMENT_SAMPLES = 512  # read from a stream to estimate its mean and deviation


def as_floats(samples: Tensor) -> Tensor:
    return samples.float().div_(255) if samples.dtype == torch.uint8 else samples


def fit(samples: Tensor, shape: tuple[int, ...], framing: Framing) -> Tensor:
    """Crop channels-first images around the centre, and resize them to `shape`."""
    if samples.shape[2:] != shape[1:] or framing.crop_pct < 1:
        samples = _cropped(samples, shape, framing)
        samples = functional.interpolate(
            samples, shape[1:], mode=framing.interpolation, antialias=True
        )
    return samples if samples.shape[1] == shape[0] else torch.cat([samples] * shape[0], dim=1)


def _cropped(samples: Tensor, shape: tuple[int, ...], framing: Framing) -> Tensor:
    for axis, side in enumerate(framing.kept(samples.shape[2:], shape[1:]), 2):
        kept = max(1, round(side))
        samples = samples.narrow(axis, (samples.shape[axis] - kept) // 2, kept)
    return samples


def within(shape: tuple[int, ...], size: int | None) -> tuple[int, ...]:
    """An image's shape with no side above `size`. A signal keeps its length."""
    channels, *sides = shape
    if size is None or len(sides) <= 1 or size >= max(sides):
        return shape
    return (channels, *(max(1, round(side * size / max(sides))) for side in sides))


def sized(split: Split, shape: tuple[int, ...], framing: Framing) -> Split:
    """Images in memory are only cropped and shrunk here: a loader enlarges each batch."""
    inputs, own = split.inputs, split.shape
    if own == shape and framing == Framing():
        return split
    to_grey = isinstance(inputs, Stream) and inputs.converts_colours and shape[0] == 1
    if len(own) != 3 or len(shape) != 3 or not (own[0] in (1, shape[0]) or to_grey):
        raise UserError(
            f"The network takes samples of shape {list(shape)}, channels first, "
            f"but the data's are {list(own)}."
        )
    if isinstance(inputs, Stream):
        sample_shape = (*shape[1:], shape[0])
        return replace(split, inputs=replace(inputs, sample_shape=sample_shape, framing=framing))
    if math.prod(shape[1:]) >= math.prod(own[1:]):
        if framing.crop_pct < 1:
            inputs = _cropped(inputs.movedim(3, 1), shape, framing).movedim(1, 3).contiguous()
        return replace(split, inputs=inputs)
    shrunk = [fit(chunk.movedim(3, 1), (own[0], *shape[1:]), framing) for chunk in _chunks(inputs)]
    return replace(split, inputs=torch.cat(shrunk).movedim(1, 3).contiguous())


def moments(inputs: Tensor | Stream, *, by_column: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each channel or column. A constant one gets 1."""
    samples = inputs[:MOMENT_SAMPLES].load() if isinstance(inputs, Stream) else inputs
    sums = torch.zeros(2, samples[0].numel(), dtype=torch.float64)
    for chunk in _chunks(samples):
        values = chunk.flatten(1).double()
        sums[0] += values.sum(0)
        sums[1] += values.square_().sum(0)
    pooled = sums[:, None] if by_column else sums.view(2, -1, samples.shape[-1]).mean(1)
    mean, square = pooled / len(samples)
    variance, unit = square - mean.square(), as_floats(samples.new_ones(()))
    return (mean * unit).float(), (variance.sqrt() * unit).where(
        variance > 1e-12 * square, 1
    ).float()


def _chunks(samples: Tensor) -> Iterator[Tensor]:
    return iter(samples.split(max(1, CHUNK_VALUES // samples[0].numel())))
