"""From a name to a split, sized and measured data set."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from bayesnas.data.dataset import Augmentation, Dataset, Source, Split
from bayesnas.data.framing import Framing
from bayesnas.data.labels import check_not_quantities
from bayesnas.data.samples import moments, sized, within
from bayesnas.data.settings import Data
from bayesnas.data.sources import SOURCES
from bayesnas.data.stream import Stream
from bayesnas.errors import UserError

TEST_SHARE = 0.1
TAKE_A_PATH = ("folder", "arrays", "imagenet", "ecg")


def load_dataset(
    settings: Data,
    root: str | None = None,
    *,
    shape: Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    framing: Framing | None = None,
) -> Dataset:
    """The keywords come from the data, unless a pretrained network sets them."""
    source, framing = read_source(settings, root), framing or Framing()
    if source.train and source.numbered and settings.revision > 1:
        counts = source.train.targets.bincount().tolist()
        check_not_quantities(source.classes, counts, str(settings.path))
    train, validation, test = split_source(source, settings)
    if train is None or len(train.targets.unique()) < 2:
        raise UserError(
            f"{settings.path or settings.name} leaves training samples of fewer than 2 classes: "
            "add some, or hold out fewer."
        )
    size = settings.size or source.default_size
    wanted = tuple(shape or within(train.shape, size))
    largest = source.default_size and max(source.default_size, size or 0)
    full_shape = tuple(shape or within(train.shape, largest))

    train, validation, test = (
        part and sized(part, wanted, framing) for part in (train, validation, test)
    )
    needed = sum(part.inputs.nbytes for part in (train, validation, test) if part)
    if needed <= settings.memory * 1e9:
        train, validation, test = (part and in_memory(part) for part in (train, validation, test))
    assert train is not None
    own_mean, own_std = moments(train.inputs, by_column=source.table and settings.revision > 1)
    means, stds = (
        as_moment(own if given is None else torch.tensor(given).float(), wanted)
        for given, own in ((mean, own_mean), (std, own_std))
    )
    augmentation = source.augmentation
    if settings.flip is not None:
        augmentation = replace(augmentation, flip=settings.flip)
    return Dataset(
        str(settings.name),
        source.classes,
        train,
        validation,
        test,
        means,
        stds,
        augmentation if settings.augment else Augmentation(),
        wanted,
        full_shape,
        source.values,
        source.fingerprint,
        source.f1_classes,
        framing,
    )


def as_moment(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A mean or a deviation as a `Dataset` with samples of `shape` holds it."""
    return values if values.ndim > 1 else values.expand(shape[0]).contiguous()


def read_source(settings: Data, root: str | None) -> Source:
    if settings.path and settings.name not in TAKE_A_PATH:
        raise UserError("dataset.path goes with dataset=folder or dataset=arrays: add one.")
    if settings.name not in SOURCES:
        raise UserError(f"dataset={settings.name} is unknown: use one of {', '.join(SOURCES)}.")
    return SOURCES[settings.name](data_root(root), settings)


def data_root(given: str | None) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "bayesnas")
    return Path(given or os.environ.get("BAYESNAS_DATA") or cache).expanduser()


def split_source(source: Source, settings: Data) -> tuple[Split | None, Split | None, Split | None]:
    """Training, validation and test samples, the same for every seed.

    Validation data that come without test data are the test data, as ImageNet's are.
    """
    train, validation, test = source.train, source.validation, source.test
    if test is None:
        validation, test = None, validation
    if train is None:
        return None, validation, test
    if test is None:
        share = TEST_SHARE if settings.test is None else settings.test
        train, test = _hold_out(train, share, settings.revision)
    train, held = _hold_out(train, 0 if validation else settings.validation, settings.revision)
    if settings.limit:
        train = train.subset(torch.arange(min(settings.limit, len(train.targets))))
    return train, validation or held, test


def _hold_out(split: Split, share: float, revision: int) -> tuple[Split, Split | None]:
    """Shuffle, and set aside whole records: that share of each class, but never all of it.

    A small class gives one, if that leaves it two.
    """
    units = torch.arange(len(split.targets)) if split.records is None else split.records
    names, units = units.unique(return_inverse=True)
    classes = torch.empty_like(names).scatter_(0, units, split.targets)
    order = torch.randperm(len(names), generator=torch.Generator().manual_seed(0))
    held = torch.zeros(len(names), dtype=torch.bool)
    by_class = order[classes[order].argsort(stable=True)]
    for members in by_class.split(classes.bincount().tolist()):
        least = int(share > 0 and len(members) > 2 and revision > 1)
        held[members[: min(max(round(share * len(members)), least), len(members) - 1)]] = True
    shuffled = order.argsort()[units].argsort(stable=True)
    is_held = held[units[shuffled]]
    return split.subset(shuffled[~is_held]), split.subset(shuffled[is_held]) if held.any() else None


def in_memory(split: Split) -> Split:
    return replace(split, inputs=split.inputs.load()) if isinstance(split.inputs, Stream) else split
