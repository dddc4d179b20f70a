"""From a name to a split, sized and measured data set."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from bayesnas.data.arrays import read_arrays
from bayesnas.data.columns import read_number_table
from bayesnas.data.dataset import PREDICTS, Augmentation, Dataset, Source, Split
from bayesnas.data.framing import Framing
from bayesnas.data.labels import check_not_quantities
from bayesnas.data.masks import read_masks
from bayesnas.data.samples import moments, sized, within
from bayesnas.data.settings import Data
from bayesnas.data.sources import SOURCES
from bayesnas.data.stream import Stream
from bayesnas.errors import UserError

TEST_SHARE = 0.1
OWN = ("folder", "arrays", "table", "text", "masks")
TAKE_A_PATH = (*OWN, "imagenet", "ecg")


def load_dataset(
    settings: Data,
    root: str | None = None,
    *,
    shape: Sequence[int] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    framing: Framing | None = None,
    loss: str = "cross_entropy",
) -> Dataset:
    """Shape, moments and framing come from the data, unless a pretrained network sets them."""
    source, framing = read_source(settings, root, PREDICTS[loss]), framing or Framing()
    train, validation, test = checked_splits(source, settings)
    if source.predicts == "masks":  # the images have been given the size of their masks
        assert isinstance(train.inputs, Stream)
        shape, framing = train.shape, train.inputs.framing
    size = settings.size or source.default_size
    wanted = tuple(shape or within(train.shape, size))
    largest = source.default_size and max(source.default_size, size or 0)
    full_shape = tuple(shape or within(train.shape, largest))

    train = sized(train, wanted, framing)
    validation, test = (part and sized(part, wanted, framing) for part in (validation, test))
    needed = sum(part.inputs.nbytes for part in (train, validation, test) if part)
    if needed <= settings.memory * 1e9:
        train = in_memory(train)
        validation, test = (part and in_memory(part) for part in (validation, test))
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
        source.predicts,
        source.columns,
    )


def checked_splits(source: Source, settings: Data) -> tuple[Split, Split | None, Split | None]:
    """`split_source`, for data that are to be trained on."""
    where, classifies = settings.path or settings.name, source.predicts == "class"
    if source.train and classifies and source.numbered and settings.revision > 1:
        counts = source.train.targets.bincount().tolist()
        check_not_quantities(source.classes, counts, str(where))
    train, validation, test = split_source(source, settings)
    if train is None and settings.name in ("text", "table"):
        raise UserError(
            f"{where} has no training split: call a file train, or set dataset.path to one file."
        )
    if train is None or len(train.targets.unique() if classifies else train.targets) < 2:
        lack = "training samples of fewer than 2 classes" if classifies else "too few samples"
        raise UserError(f"{where} leaves {lack}: add some, or hold out fewer.")
    return train, validation, test


def as_moment(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A mean or a deviation as a `Dataset` with samples of `shape` holds it."""
    return values if values.ndim > 1 else values.expand(shape[0]).contiguous()


def read_source(
    settings: Data, root: str | None, predicts: str = "class", shape: Sequence[int] | None = None
) -> Source:
    """`shape` is that of the images, for masks that a finished network is to be scored on."""
    if settings.path and settings.name not in TAKE_A_PATH:
        raise UserError(f"dataset.path goes with dataset={', '.join(OWN)}: add one.")
    if settings.name == "arrays":
        return read_arrays(settings, predicts)
    if settings.name == "table":
        return read_number_table(settings, predicts)
    if settings.name == "masks":
        return read_masks(settings, shape)
    if settings.name == "text":
        raise UserError("dataset=text needs a tokenizer: give model=hf and its model.name.")
    if settings.name not in SOURCES:
        known = ", ".join(dict.fromkeys([*SOURCES, *OWN]))
        raise UserError(f"dataset={settings.name} is unknown: use one of {known}.")
    if predicts != "class":
        raise UserError(
            f"dataset={settings.name} has classes: loss=mse and loss=bce go with dataset=arrays, "
            "table or text."
        )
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
    classes = torch.zeros_like(names)
    if split.targets.ndim == 1:  # other targets have no one class to split by
        classes.scatter_(0, units, split.targets)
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
