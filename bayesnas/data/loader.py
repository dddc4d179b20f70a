"""Batches from data that stay on the device, or stream to it, augmented a batch at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from bayesnas.data.augment import cut_out, shift_and_flip, shift_in_time
from bayesnas.data.dataset import Augmentation, Dataset, Split
from bayesnas.data.samples import as_floats, fit
from bayesnas.data.stream import Stream
from bayesnas.devices import sent
from bayesnas.errors import UserError

_VALUES_AT_ONCE = 2**19


class Standardise(nn.Module):
    """Takes a data set's values, channels first. An exported network begins with it."""

    mean: Tensor
    std: Tensor

    def __init__(self, dataset: Dataset) -> None:
        super().__init__()
        self.register_buffer("mean", dataset.per_value(dataset.mean).clone())
        self.register_buffer("std", dataset.per_value(dataset.std).clone())

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def scaled_targets(dataset: Dataset, split: Split) -> Tensor:
    """On the scale of the network's outputs."""
    if dataset.target_scale is None:
        return split.targets
    mean, std = dataset.target_scale
    return (split.targets - mean) / std


class Loader:
    """A split in order and unchanged, for evaluation."""

    def __init__(
        self, dataset: Dataset, split: Split, batch_size: int, device: torch.device | str = "cpu"
    ) -> None:
        self.dataset, self.split = dataset, split
        self.inputs = split.inputs.to(device) if isinstance(split.inputs, Tensor) else split.inputs
        self.targets = scaled_targets(dataset, split).to(device)
        # One for each value: broadcasting over a few channels, side by side, is not vectorised.
        self._mean, self._std = (
            moment.expand(dataset.shape).movedim(0, -1).contiguous().to(device).movedim(-1, 0)
            for moment in map(dataset.per_value, (dataset.mean, dataset.std))
        )
        self._framing = replace(dataset.framing, crop_pct=1.0)  # the samples are cropped already
        self.batch_size = min(batch_size, len(self.targets))

    def __len__(self) -> int:
        return -(-len(self.targets) // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self._batches(torch.arange(len(self.targets)), self.batch_size)

    def standardise(self, x: Tensor) -> Tensor:
        """In place."""
        return x.sub_(self._mean).div_(self._std)

    def _batches(self, order: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        inputs, device = self.inputs, self.targets.device
        together = size * self._batches_at_once(size)
        rows: Sequence[Tensor] = sent(order, device).split(together) if len(order) else ()
        if isinstance(inputs, Stream):
            samples = inputs.batches(order.split(together))
        else:
            samples = (inputs.index_select(0, row) for row in rows)
        for row, chunk in zip(rows, samples, strict=False):
            prepared, targets = (
                self._prepared(sent(chunk, device)),
                self.targets.index_select(0, row),
            )
            yield from zip(prepared.split(size), targets.split(size), strict=True)

    def _batches_at_once(self, size: int) -> int:
        """Starting the operations costs a small batch more than running them."""
        values = max(math.prod(self.dataset.shape), math.prod(self.split.shape))
        return max(1, _VALUES_AT_ONCE // (size * values))

    def _prepared(self, samples: Tensor) -> Tensor:
        values = as_floats(samples.movedim(-1, 1))
        return self.standardise(fit(values, self.dataset.shape, self._framing))


class TrainingLoader(Loader):
    """Shuffled, augmented, whole batches, drawn with PyTorch's global random numbers.

    Ranks that shuffle alike each get their own part of every batch.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        device: torch.device | str = "cpu",
        *,
        augmentation: Augmentation | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        super().__init__(dataset, dataset.train, batch_size, device)
        self.batch_size = shared_batch_size(batch_size, len(self.targets), ranks)
        self.augmentation = augmentation or dataset.augmentation
        self.rank, self.ranks = rank, ranks

    def __len__(self) -> int:
        return len(self.targets) // self.batch_size

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.starting_at(0)

    def starting_at(self, index: int) -> Iterator[tuple[Tensor, Tensor]]:
        return self._batches(self.own_rows(index).flatten(), self.batch_size // self.ranks)

    def own_rows(self, index: int) -> Tensor:
        """Shuffle, and return this rank's samples for each batch from `index` on."""
        order = torch.randperm(len(self.targets))[: len(self) * self.batch_size]
        return order.view(len(self), self.ranks, -1)[index:, self.rank]

    def with_cutout(self, x: Tensor) -> Tensor:
        hole = round(self.augmentation.cutout * min(x.shape[2:]))
        return cut_out(x, hole) if hole else x

    def _batches_at_once(self, size: int) -> int:
        # Each batch is augmented under its own step's seed, so that a run can resume anywhere.
        return super()._batches_at_once(size) if self.augmentation == Augmentation() else 1

    def _prepared(self, samples: Tensor) -> Tensor:
        shift = round(self.augmentation.shift * min(samples.shape[1:-1], default=0))
        if samples.ndim <= 3:
            return super()._prepared(shift_in_time(samples, shift) if shift else samples)
        if shift or self.augmentation.flip:
            samples = shift_and_flip(samples, shift, self.augmentation.flip)
        return self.with_cutout(super()._prepared(samples))


def shared_batch_size(wanted: int, samples: int, ranks: int) -> int:
    size = min(wanted, samples)
    if wanted % ranks or size < 2 * ranks:
        raise UserError(
            f"batch_size={wanted} does not give {ranks} devices the same 2 or more samples "
            "each: change one of them."
        )
    return size - size % ranks


class Placement(Protocol):
    """Where this process runs, as `Hardware` says."""

    device: torch.device
    rank: int
    ranks: int


class Loaders(NamedTuple):
    train: TrainingLoader
    validation: Loader | None
    test: Loader | None


def make_loaders(
    dataset: Dataset, batch_size: int, hardware: Placement, *, cutout: float | None = None
) -> Loaders:
    """`cutout` replaces the data set's own."""
    augmentation = dataset.augmentation
    train = TrainingLoader(
        dataset,
        batch_size,
        hardware.device,
        augmentation=augmentation if cutout is None else replace(augmentation, cutout=cutout),
        rank=hardware.rank,
        ranks=hardware.ranks,
    )
    validation, test = (
        Loader(dataset, split, batch_size, hardware.device) if split else None
        for split in (dataset.validation, dataset.test)
    )
    return Loaders(train, validation, test)
