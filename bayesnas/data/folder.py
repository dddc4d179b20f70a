"""A folder for each class, perhaps inside a folder for each split."""

import os
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from bayesnas.data.dataset import SPLIT_NAMES, Augmentation, Source, Split, class_number
from bayesnas.data.images import stream_images
from bayesnas.errors import UserError
from bayesnas.settings import Data

DEFAULT_SIZE = 224
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm"),
    # These are photos too, so they are refused by name, not skipped as stray files.
    *(".heic", ".heif", ".avif", ".jxl"),
)
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")

Classes = dict[str, list[str]]  # the files of each


def read_folder(root: Path, settings: Data) -> Source:
    if settings.path is None:
        raise UserError("dataset=folder needs dataset.path=DIR, with a folder for each class.")
    try:
        found = {name: _classes(folder) for name, folder in _splits(Path(settings.path)).items()}
    except OSError as error:
        raise UserError(
            f"Cannot read the folder {error.filename}: {error.strerror}. Check dataset.path."
        ) from error
    classes = list(next(iter(found.values())))
    numbers = {name: number for number, name in enumerate(classes)}
    labels: dict[str, list[int]] = {split: [] for split in found}
    for split, members in found.items():
        for name, own in members.items():
            where = f"The {split} split of {settings.path}"
            labels[split] += [class_number(name, numbers, where)] * len(own)
    files = [file for members in found.values() for own in members.values() for file in own]
    stream, checksum = stream_images(files)
    rows = stream.rows.split([len(own) for own in labels.values()])
    splits = {
        split: Split(replace(stream, rows=own), torch.tensor(labels[split]))
        for split, own in zip(labels, rows, strict=True)
    }
    return Source(
        classes,
        splits.get("train"),
        splits.get("validation"),
        splits.get("test"),
        augmentation=Augmentation(shift=1 / 8),
        fingerprint=str(zlib.crc32(ascii([classes, labels]).encode(), checksum)),
        default_size=DEFAULT_SIZE,
    )


def read_imagenet(root: Path, settings: Data) -> Source:
    source = read_folder(root, replace(settings, path=settings.path or str(root / "imagenet")))
    return source._replace(augmentation=replace(source.augmentation, flip=True))


def image_files(folder: str | Path) -> Iterator[str]:
    """At any depth, in an order that is the same on every system."""
    for entry in _entries(folder):
        if entry.is_dir():
            yield from image_files(entry.path)
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


def _splits(folder: Path) -> dict[str, Path]:
    """A folder named `train` with no folders inside is a class, as among vehicles."""
    splits = {}
    for split, spellings in SPLIT_NAMES.items():
        named = [entry for entry in _folders(folder) if entry.name.lower() in spellings]
        named = [entry for entry in named if _folders(entry.path)]
        if len(named) > 1:
            raise UserError(
                f"{folder} has both {named[0].name} and {named[1].name}: keep one {split} split."
            )
        if named:
            splits[split] = Path(named[0].path)
    return splits or {"train": folder}


def _classes(folder: Path) -> Classes:
    classes: Classes = {}
    for entry in _folders(folder):
        if not (files := list(image_files(entry.path))):
            raise UserError(f"The class folder {entry.path} holds no images: fill or remove it.")
        classes.setdefault(_name(entry), []).extend(files)
    if not classes:
        raise UserError(f"{folder} has no class folders: put each class's images in its own.")
    return classes


def _folders(folder: str | Path) -> list[os.DirEntry[str]]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name not in SYSTEM_FOLDERS]
    return sorted(shown, key=_name)


def _name(entry: os.DirEntry[str]) -> str:
    """macOS spells an accented letter as two characters."""
    return unicodedata.normalize("NFC", entry.name)
