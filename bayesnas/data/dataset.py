"""A data set, and its parts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from torch import Tensor

from bayesnas.data.framing import Framing
from bayesnas.data.stream import Stream
from bayesnas.errors import UserError

# What a network `predicts` under each loss. Images may have "masks", and plain text has "tokens".
PREDICTS = {"cross_entropy": "class", "mse": "values", "bce": "labels"}


class Corpus(Protocol):
    """Texts, for which a `Split` has only their row numbers."""

    def encode(self, rows: Tensor) -> dict[str, Tensor]:
        """The keywords of a model's call."""

    def lengths(self, rows: Tensor) -> Tensor:
        """In any unit, to sort by."""


@dataclass(frozen=True)
class Split:
    """Samples, channels last, and their targets. Bytes stand for values from 0 to 1.

    Targets are class numbers, masks of them in bytes, or rows of values or of 0 and 1.

    Where samples are windows of longer records, `records` numbers the record of each.
    """

    inputs: Tensor | Stream
    targets: Tensor
    records: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one sample, channels first as a network takes it."""
        _, *sides, channels = self.inputs.shape
        return (channels, *sides)

    def subset(self, indices: Tensor) -> "Split":
        records = None if self.records is None else self.records[indices]
        return Split(self.inputs[indices], self.targets[indices], records)


@dataclass(frozen=True)
class Augmentation:
    """`shift` and `cutout` are shares of a sample's shorter side."""

    shift: float = 0.0
    flip: bool = False
    cutout: float = 0.0


class Source(NamedTuple):
    """A data set as it was found: its own splits, at its own size."""

    classes: list[str]
    train: Split | None
    validation: Split | None = None
    test: Split | None = None
    augmentation: Augmentation = Augmentation()
    values: str = "pixels"
    fingerprint: str = ""
    default_size: int | None = None  # larger images shrink to it, unless a size is asked for
    f1_classes: tuple[int, ...] = ()
    table: bool = False  # whether a sample is a row of columns, each in its own unit
    numbered: bool = False  # whether the labels were numbers
    predicts: str = "class"
    columns: tuple[str, ...] = ()  # the names of the inputs in a file of columns


@dataclass(frozen=True)
class Dataset:
    """`values` are `pixels` from 0 to 1, `raw` numbers, standardised `ecg` windows, or `text`.

    `mean` and `std` are on that scale: one for each channel, or `[1, columns]` for a table.
    `classes` name the outputs, whatever the network `predicts`.
    """

    name: str
    classes: list[str]
    train: Split
    validation: Split | None
    test: Split | None
    mean: Tensor
    std: Tensor
    augmentation: Augmentation
    shape: tuple[int, ...]  # of a sample in a batch, channels first
    full_shape: tuple[int, ...]  # the same, had no smaller size been asked for
    values: str = "pixels"
    fingerprint: str = ""  # changes with the user's files; empty for fixed data
    f1_classes: tuple[int, ...] = ()  # those whose mean F1 is the data set's own score
    framing: Framing = Framing()
    predicts: str = "class"
    columns: tuple[str, ...] = ()
    target_scale: tuple[Tensor, Tensor] | None = None  # a mean and a deviation that outputs lack
    corpus: Corpus | None = None

    def per_value(self, moment: Tensor) -> Tensor:
        """A mean or a deviation, with the axes of a sample."""
        return moment if moment.ndim > 1 else moment.view(-1, *[1] * (len(self.shape) - 1))


def with_splits(dataset: Dataset, change: Callable[[Split], Split]) -> Dataset:
    validation, test = (part and change(part) for part in (dataset.validation, dataset.test))
    return replace(dataset, train=change(dataset.train), validation=validation, test=test)


def class_number(name: str, numbers: Mapping[str, int], where: str) -> int:
    """Letter case counts only among classes that differ in nothing else."""
    if name in numbers:
        return numbers[name]
    alike = [number for known, number in numbers.items() if known.casefold() == name.casefold()]
    if len(alike) != 1:
        raise UserError(
            f"{where} has the class {name!r}, which the training data lack: rename or remove it."
        )
    return alike[0]
