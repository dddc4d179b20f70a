"""Batches from data that stay on the device, augmented a batch at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from bayesnas.data.dataset import Augmentation, Dataset, Split
from bayesnas.errors import UserError


class Standardise(nn.Module):
    """Takes values from 0 to 1, channels first. An exported network begins with it."""

    mean: Tensor
    std: Tensor

    def __init__(self, dataset: Dataset) -> None:
        super().__init__()
        shape = (-1, *[1] * (len(dataset.shape) - 1))
        self.register_buffer("mean", dataset.mean.view(shape).clone())
        self.register_buffer("std", dataset.std.view(shape).clone())

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class Loader:
    """A split in order and unchanged, for evaluation."""

    def __init__(
        self, dataset: Dataset, split: Split, batch_size: int, device: torch.device | str = "cpu"
    ) -> None:
        self.inputs, self.targets = (tensor.to(device) for tensor in split)
        self.standardise = Standardise(dataset).to(device)
        self.batch_size = min(batch_size, len(self.targets))

    def __len__(self) -> int:
        return -(-len(self.targets) // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        images, targets = self.inputs.split(self.batch_size), self.targets.split(self.batch_size)
        return zip(map(self._to_floats, images), targets, strict=True)

    def _to_floats(self, images: Tensor) -> Tensor:
        return self.standardise(images.movedim(-1, 1) / 255)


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
        if batch_size % ranks or self.batch_size < 2 * ranks:
            raise UserError(
                f"batch_size={batch_size} does not give {ranks} devices the same 2 or more samples "
                "each: change one of them."
            )
        self.batch_size -= self.batch_size % ranks
        self.augmentation = augmentation or dataset.augmentation
        self.rank, self.ranks = rank, ranks

    def __len__(self) -> int:
        return len(self.targets) // self.batch_size

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.starting_at(0)

    def starting_at(self, index: int) -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(self.targets))[: len(self) * self.batch_size]
        rows = order.view(len(self), self.ranks, -1)[index:, self.rank].to(self.targets.device)
        return ((self._augmented(self.inputs[row]), self.targets[row]) for row in rows)

    def _augmented(self, images: Tensor) -> Tensor:
        side = min(images.shape[1:-1])
        shift, hole = round(self.augmentation.shift * side), round(self.augmentation.cutout * side)
        if shift or self.augmentation.flip:
            images = shift_and_flip(images, shift, self.augmentation.flip)
        x = self._to_floats(images)
        return cut_out(x, hole) if hole else x


def shift_and_flip(images: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each channels-last image by up to `shift` pixels over black, and mirror half."""
    count, height, width, channels = images.shape
    device = images.device
    padded = functional.pad(images, (0, 0, shift, shift, shift, shift))
    top, left = torch.randint(2 * shift + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    if flip:
        columns = columns.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1))
    rows = rows + torch.arange(count, device=device)[:, None] * padded.shape[1]
    pixels = rows[:, :, None] * padded.shape[2] + columns[:, None]
    return padded.reshape(-1, channels).index_select(0, pixels.flatten()).view(images.shape)


def cut_out(x: Tensor, size: int) -> Tensor:
    """Zero a square in each image, in place. It may hang over the border."""
    inside = []
    for length in x.shape[2:]:
        first = torch.randint(length, (len(x), 1), device=x.device) - size // 2
        offsets = torch.arange(length, device=x.device) - first
        inside.append((offsets >= 0) & (offsets < size))
    return x.masked_fill_(inside[0][:, None, :, None] & inside[1][:, None, None, :], 0)
