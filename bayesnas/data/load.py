"""From a name to a split, sized and measured data set."""

import os
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.data.dataset import Augmentation, Dataset, Split, sample_shape
from bayesnas.data.sources import SOURCES
from bayesnas.errors import UserError
from bayesnas.settings import Data

CHUNK = 1024  # images that are converted at a time


def load_dataset(settings: Data, root: str | None = None) -> Dataset:
    """The validation split comes from the training data, and is the same for every seed."""
    if settings.name not in SOURCES:
        raise UserError(f"dataset={settings.name} is unknown: use one of {', '.join(SOURCES)}.")
    source = SOURCES[settings.name](data_root(root), settings)
    order = torch.randperm(len(source.train.targets), generator=torch.Generator().manual_seed(0))
    held = round(settings.validation * len(order))
    if len(order) - held < 2:
        raise UserError(f"dataset.validation={settings.validation} leaves no data: lower it.")
    train = _shrink(source.train.subset(order[held:][: settings.limit]), settings.size)
    mean, std = _channel_moments(train.inputs)
    return Dataset(
        settings.name,
        source.classes,
        train,
        _shrink(source.train.subset(order[:held]), settings.size) if held else None,
        source.test and _shrink(source.test, settings.size),
        mean,
        std,
        source.augmentation if settings.augment else Augmentation(),
        sample_shape(source.train),
    )


def data_root(given: str | None) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "bayesnas")
    return Path(given or os.environ.get("BAYESNAS_DATA") or cache).expanduser()


def _shrink(split: Split, size: int | None) -> Split:
    height, width = split.inputs.shape[1:3]
    if size is None or size >= max(height, width):
        return split
    sides = [max(1, round(side * size / max(height, width))) for side in (height, width)]
    chunks = [
        functional.interpolate(chunk.movedim(3, 1), sides, mode="bilinear", antialias=True)
        for chunk in split.inputs.split(CHUNK)
    ]
    return Split(torch.cat(chunks).movedim(1, 3).contiguous(), split.targets)


def _channel_moments(images: Tensor) -> tuple[Tensor, Tensor]:
    counts = torch.zeros(images.shape[-1], 256, dtype=torch.float64)
    for chunk in images.split(CHUNK):
        counts += torch.stack([c.flatten().bincount(minlength=256) for c in chunk.unbind(-1)])
    shares, levels = counts / counts.sum(1, keepdim=True), torch.arange(256).double() / 255
    mean = shares @ levels
    variance = (shares * (levels - mean[:, None]).square()).sum(1)
    return mean.float(), variance.sqrt().where(variance > 0, 1).float()
