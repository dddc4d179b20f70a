"""Images, each with a mask that gives every pixel its class."""

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.data.dataset import Dataset, Source, Split, with_splits
from bayesnas.data.folder import checksum, folders_in, image_files
from bayesnas.data.framing import Framing
from bayesnas.data.images import read_mask, sides_of, stream_images
from bayesnas.data.loader import TrainingLoader
from bayesnas.data.samples import within
from bayesnas.data.settings import Data
from bayesnas.data.split_names import name_splits
from bayesnas.data.tables.text_table import read_lines
from bayesnas.errors import UserError
from bayesnas.task.likelihoods import VOID

IMAGES, MASKS = ("images", "image", "imgs", "img"), ("masks", "mask", "labels", "annotations")
NAMES = "classes.txt"
DEFAULT_SIZE = 512
STRIDE = 32  # most encoders halve an image five times, and their decoders need it back exactly


def read_masks(settings: Data, shape: Sequence[int] | None = None) -> Source:
    """Images and masks are resized whole, to `shape` if that is given."""
    if settings.path is None:
        raise UserError("dataset=masks needs dataset.path=DIR, with images/ and masks/ in it.")
    path = Path(settings.path)
    try:
        found = {split: _pairs(*both) for split, both in _splits(path, settings.revision).items()}
    except OSError as error:
        raise UserError(
            f"Cannot read the folder {error.filename}: {error.strerror}. Check dataset.path."
        ) from error
    pairs = [pair for own in found.values() for pair in own]
    stream = stream_images([image for image, _ in pairs])
    *sides, channels = stream.sample_shape
    if shape is None:
        _, *sides = within((channels, *sides), settings.size or DEFAULT_SIZE)
        shape = channels, *(STRIDE * round(x / STRIDE) if x > STRIDE else x for x in sides)
    stream = replace(stream, sample_shape=(*shape[1:], shape[0]), framing=Framing(squash=True))
    masks = torch.stack([_mask(image, mask, shape[1:]) for image, mask in pairs])
    classes = _numbered(masks, settings)
    counts = [len(own) for own in found.values()]
    splits = {
        split: Split(stream[rows], masks[rows])
        for split, rows in zip(found, stream.rows.split(counts), strict=True)
    }
    files = checksum([file for pair in pairs for file in pair], settings.revision)
    return Source(
        classes,
        splits.get("train"),
        splits.get("validation"),
        splits.get("test"),
        fingerprint=str(zlib.crc32(ascii([classes, list(found), counts]).encode(), files)),
        predicts="masks",
    )


def for_outputs(dataset: Dataset, outputs: int) -> tuple[Dataset, int | None]:
    """The data as a network with so many outputs takes them, and the label that it must ignore.

    One output stands for two classes. A label just past the last output marks unlabelled pixels.
    """
    count, found = max(outputs, 2), len(dataset.classes)
    if found > count + (outputs > 1):
        raise UserError(
            f"The model has {outputs} outputs, but the masks have {found} classes. If a label "
            "marks pixels that do not count, set dataset.ignore to it."
        )
    classes = [*dataset.classes, *map(str, range(found, count))][:count]
    if found <= count:
        return replace(dataset, classes=classes), None

    def cleared(split: Split) -> Split:
        return replace(split, targets=split.targets.masked_fill(split.targets == count, VOID))

    return replace(with_splits(dataset, cleared), classes=classes), count


@dataclass(frozen=True)
class MaskTraining:
    """`loader` does not augment. With `flip`, half the images are mirrored, with their masks."""

    loader: TrainingLoader
    flip: bool

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.starting_at(0)

    def starting_at(self, index: int) -> Iterator[tuple[Tensor, Tensor]]:
        return (self._mirrored(*batch) for batch in self.loader.starting_at(index))

    def _mirrored(self, images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        if not self.flip:
            return images, masks
        stays = torch.rand(len(images), 1, 1, device=images.device) < 0.5
        return images.where(stays[:, None], images.flip(-1)), masks.where(stays, masks.flip(-1))


def _splits(path: Path, revision: int) -> dict[str, tuple[Path, Path]]:
    """The splits may lie above the folders of images and masks, or within them."""

    def named(folder: Path) -> dict[str, str]:
        return name_splits([entry.name for entry in folders_in(folder)], str(folder), revision)

    if both := _both(path):
        inner = named(both[0])
        return {key: (both[0] / x, both[1] / x) for key, x in inner.items()} or {"train": both}
    found = {split: _both(path / name) for split, name in named(path).items()}
    if "test" in found and found["test"] is None:  # it may have no labels
        del found["test"]
    if not found or None in found.values():
        raise UserError(f"{path} needs images/ and masks/, in it or in train/, val/ and test/.")
    return {split: both for split, both in found.items() if both}


def _both(folder: Path) -> tuple[Path, Path] | None:
    inside = {entry.name.casefold(): Path(entry.path) for entry in folders_in(folder)}
    images, masks = ([inside[x] for x in names if x in inside] for names in (IMAGES, MASKS))
    return (images[0], masks[0]) if images and masks else None


def _pairs(images: Path, masks: Path) -> list[tuple[str, str]]:
    def key(file: str, folder: Path) -> str:
        return str(Path(file).relative_to(folder).with_suffix("")).casefold()

    by_name: dict[str, str] = {}
    for file in image_files(masks):
        if (other := by_name.setdefault(re.sub(r"[-_.]mask$", "", key(file, masks)), file)) != file:
            raise UserError(f"{other} and {file} are masks of one image: keep one.")
    files = list(image_files(images))
    if not files:
        raise UserError(f"{images} holds no images.")
    if alone := [file for file in files if key(file, images) not in by_name]:
        raise UserError(f"{alone[0]} has no mask of its name in {masks}: add one, or remove it.")
    return [(file, by_name[key(file, images)]) for file in files]


def _mask(image: str, file: str, sides: Sequence[int]) -> Tensor:
    mask, (height, width) = torch.from_numpy(read_mask(file)), sides_of(image)
    if mask.shape != (height, width):
        raise UserError(
            f"The mask {file} is {mask.shape[1]} x {mask.shape[0]} pixels, but its image is "
            f"{width} x {height}."
        )
    return functional.interpolate(mask[None, None], tuple(sides), mode="nearest-exact")[0, 0]


def _numbered(masks: Tensor, settings: Data) -> list[str]:
    """Give the ignored pixels `VOID`, in place, and return the names of the classes."""
    labels = set(masks.flatten().bincount().nonzero()[:, 0].tolist())
    if labels == {0, VOID} and settings.ignore is None:  # white on black
        labels = {0, 1}
        masks.clamp_(max=1)
    if settings.ignore is not None and settings.ignore in labels:
        masks.masked_fill_(masks == settings.ignore, VOID)
    if not (labels := labels - {settings.ignore, VOID}):
        raise UserError(f"Every pixel of the masks in {settings.path} is ignored.")
    file = Path(str(settings.path), NAMES)
    lines = read_lines(file, settings.encoding) if file.is_file() else []
    names = [line.strip() for line in lines if line.strip()]
    return [*names, *map(str, range(len(names), max(labels) + 1))]
