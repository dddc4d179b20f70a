"""A folder for each class, perhaps inside a folder for each split."""

import os
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from bayesnas.data.dataset import Augmentation, Source, Split, class_number
from bayesnas.data.images import stream_images
from bayesnas.data.settings import Data
from bayesnas.data.split_names import name_splits
from bayesnas.errors import UserError

DEFAULT_SIZE = 224
FIRST_SUFFIXES = (  # those of revision 1
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm"),
    # These are photos too, so they are refused by name, not skipped as stray files.
    *(".heic", ".heif", ".avif", ".jxl"),
)
SUFFIXES = (
    *FIRST_SUFFIXES,
    *(".jpe", ".jif", ".jfi", ".mpo", ".apng", ".dib", ".pnm"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
)
FIRST_TAIL_BYTES = 1 << 14
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")

Classes = dict[str, list[str]]  # the files of each


def read_folder(root: Path, settings: Data) -> Source:
    if settings.path is None:
        raise UserError("dataset=folder needs dataset.path=DIR, with a folder for each class.")
    suffixes = SUFFIXES if settings.revision > 1 else FIRST_SUFFIXES
    try:
        folders = _splits(Path(settings.path), settings.revision)
        found = {split: _classes(folder, suffixes) for split, folder in folders.items()}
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
    stream, content = stream_images(files), checksum(files, settings.revision)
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
        fingerprint=str(zlib.crc32(ascii([classes, labels]).encode(), content)),
        default_size=DEFAULT_SIZE,
    )


def read_imagenet(root: Path, settings: Data) -> Source:
    source = read_folder(root, replace(settings, path=settings.path or str(root / "imagenet")))
    return source._replace(augmentation=replace(source.augmentation, flip=True))


def image_files(folder: str | Path, suffixes: tuple[str, ...] = SUFFIXES) -> Iterator[str]:
    """At any depth, in an order that is the same on every system."""
    for entry in entries_of(folder):
        if entry.is_dir():
            yield from image_files(entry.path, suffixes)
        elif entry.name.lower().endswith(suffixes):
            yield entry.path


def _splits(folder: Path, revision: int) -> dict[str, Path]:
    """A folder named `train` with no folders inside is a class, as among vehicles."""
    inside = {entry.name: _folder_names(entry.path) for entry in folders_in(folder)}
    named = name_splits([name for name in inside if inside[name]], str(folder), revision)
    splits = {split: folder / name for split, name in named.items()}
    if not splits or revision == 1:
        return splits or {"train": folder}
    # Unpacking an archive often gives `train/train/CLASS`.
    splits = {
        split: path / path.name if inside[path.name] == {path.name.casefold()} else path
        for split, path in splits.items()
    }
    classes = _folder_names(next(iter(splits.values())))
    for name in inside:
        if name not in named.values() and inside[name] & classes:
            raise UserError(
                f"{folder / name} has class folders, but its name is not that of a split: "
                "call it train, val or test, or move it away."
            )
    return splits


def _classes(folder: Path, suffixes: tuple[str, ...]) -> Classes:
    classes: Classes = {}
    for entry in folders_in(folder):
        if not (files := list(image_files(entry.path, suffixes))):
            raise UserError(f"The class folder {entry.path} holds no images: fill or remove it.")
        classes.setdefault(_name(entry), []).extend(files)
    if not classes:
        raise UserError(f"{folder} has no class folders: put each class's images in its own.")
    return classes


def checksum(files: list[str], revision: int) -> int:
    """Revision 1 read only each file's length and its end."""
    sums = []
    for file in files:
        with open(file, "rb") as raw:
            length = raw.seek(0, os.SEEK_END)
            raw.seek(0 if revision > 1 else max(0, length - FIRST_TAIL_BYTES))
            sums.append(zlib.crc32(raw.read(), length % 2**32))
    return zlib.crc32(np.array(sums).tobytes())


def _folder_names(folder: str | Path) -> set[str]:
    return {_name(entry).casefold() for entry in folders_in(folder)}


def folders_in(folder: str | Path) -> list[os.DirEntry[str]]:
    return [entry for entry in entries_of(folder) if entry.is_dir()]


def entries_of(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name not in SYSTEM_FOLDERS]
    return sorted(shown, key=_name)


def _name(entry: os.DirEntry[str]) -> str:
    """macOS spells an accented letter as two characters."""
    return unicodedata.normalize("NFC", entry.name)
