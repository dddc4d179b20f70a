"""A data set held in memory."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Split(NamedTuple):
    """Images as bytes, `[sample, height, width, channel]`, and their class numbers."""

    inputs: Tensor
    targets: Tensor

    def subset(self, indices: Tensor) -> "Split":
        return Split(self.inputs[indices], self.targets[indices])


@dataclass(frozen=True)
class Augmentation:
    """`shift` and `cutout` are shares of the image's shorter side."""

    shift: float = 0.0
    flip: bool = False
    cutout: float = 0.0


@dataclass(frozen=True)
class Dataset:
    """`mean` and `std` are the training images', for each channel, on a scale from 0 to 1."""

    name: str
    classes: list[str]
    train: Split
    validation: Split | None
    test: Split | None
    mean: Tensor
    std: Tensor
    augmentation: Augmentation
    full_shape: tuple[int, ...]  # of a sample before any shrinking

    @property
    def shape(self) -> tuple[int, ...]:
        return sample_shape(self.train)


def sample_shape(split: Split) -> tuple[int, ...]:
    """Channels first, as a network takes it."""
    return tuple(split.inputs.movedim(-1, 1).shape[1:])
