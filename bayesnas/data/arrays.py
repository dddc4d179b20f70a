"""Images or signals in an `.npz` file."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bayesnas.data.dataset import Augmentation, Source, Split, class_number
from bayesnas.data.framing import Framing
from bayesnas.data.labels import read_labels, read_rows
from bayesnas.data.npz import Member, read_members
from bayesnas.data.samples import fit
from bayesnas.data.settings import Data
from bayesnas.data.split_names import USUAL, name_splits
from bayesnas.data.stream import Stream
from bayesnas.errors import UserError

MAX_SAMPLE_VALUES = 250_000_000
FEW_CHANNELS = 4  # an axis this short is taken for channels, if no other is
LAYOUTS = {2: ("NL",), 3: ("NHW", "NCL", "NLC"), 4: ("NCHW", "NHWC")}


def read_arrays(settings: Data, predicts: str) -> Source:
    if settings.path is None:
        raise UserError("dataset=arrays needs dataset.path=FILE.npz, with x_train and y_train.")
    members = read_members(Path(settings.path))
    pairs = _pairs(members, settings)
    first, labels = next(iter(pairs.values()))
    needed = sum(math.prod(x.shape) * _dtype(x).itemsize for x, _ in pairs.values())
    table = len(first.shape) == 2 and values_of(first) == "raw" and settings.layout is None
    flat = table and predicts != "class"
    classes: list[str] = []
    splits = {}
    for split, (x, y) in pairs.items():
        if (x.shape[1:], _dtype(x)) != (first.shape[1:], _dtype(first)):
            raise UserError(
                f"{x} is {x.dtype}{list(x.shape)}, but {first} is {first.dtype}"
                f"{list(first.shape)}: give all samples one shape and type."
            )
        inputs = read_samples(x, settings.layout, stream=needed > settings.memory * 1e9, flat=flat)
        if predicts != "class":
            rows = torch.from_numpy(read_rows(y, x.shape[0], predicts))
            classes = classes or [str(column) for column in range(rows.shape[1])]
            if rows.shape[1] != len(classes):
                raise UserError(f"{y} has {rows.shape[1]} targets a sample, not {len(classes)}.")
            splits[split] = Split(inputs, rows)
            continue
        names, indices = read_labels(y, x.shape[0])
        classes = classes or list(dict.fromkeys(names))
        numbers = {name: number for number, name in enumerate(classes)}
        targets = torch.tensor([class_number(name, numbers, str(y)) for name in names])
        splits[split] = Split(inputs, targets[indices])
    images = len(inputs.shape) == 4
    return Source(
        classes,
        splits.get("train"),
        splits.get("validation"),
        splits.get("test"),
        # Shifts fill with 0, which is black for pixels and could mean anything in other values.
        Augmentation(shift=1 / 8 if images and values_of(first) == "pixels" else 0),
        values_of(first),
        fingerprint=str([member.entry.CRC for pair in pairs.values() for member in pair]),
        table=table and not flat,
        numbered=labels.dtype.kind in "iuf" and labels.shape[1:] in ((), (1,)),
        predicts=predicts,
    )


def values_of(member: Member) -> str:
    return "pixels" if member.dtype == np.uint8 else "raw"


def read_samples(
    member: Member, layout: str | None, *, stream: bool, flat: bool = False
) -> Tensor | Stream:
    """Channels last: bytes as they are, other numbers as float32. Compressed ones cannot stream.

    With `flat`, the columns of a table are its channels.
    """
    if member.dtype.kind not in "biufO":
        raise UserError(f"{member} holds {member.dtype.name}: give real numbers.")
    if math.prod(member.shape[1:]) > MAX_SAMPLE_VALUES:
        raise UserError(f"{member} is over the limit of {MAX_SAMPLE_VALUES:,} values a sample.")
    if 0 in member.shape:
        raise UserError(f"{member} is empty: its shape is {list(member.shape)}.")
    stream = stream and not member.compressed
    axes = None if member.dtype.hasobject else _layout(member, layout)
    array = member.mapped() if stream else member.load()
    array = np.moveaxis(array, 1, -1) if axes in ("NCHW", "NCL") else array
    array = array[..., None] if axes == "NHW" or (axes == "NL" and not flat) else array
    if not stream:
        return _converted(array, member, 0)

    def read(row: int, shape: tuple[int, ...], framing: Framing) -> Tensor:
        sample = _converted(np.array(array[row : row + 1]), member, row).movedim(-1, 1)
        return fit(sample, (shape[-1], *shape[:-1]), framing)[0].movedim(0, -1)

    return Stream(read, torch.arange(len(array)), array.shape[1:], _dtype(member))


def _pairs(members: dict[str, Member], settings: Data) -> dict[str, tuple[Member, Member]]:
    path, pairs = str(settings.path), {}
    names = dict.fromkeys(name[2:] for name in members if name.startswith(("x_", "y_")))
    # A name such as `x_train_mean` says a split, but has no partner.
    whole = [n for n in names if n in USUAL or (f"x_{n}" in members and f"y_{n}" in members)]
    for split, name in name_splits(whole, path, settings.revision).items():
        x, y = members.get(f"x_{name}"), members.get(f"y_{name}")
        if not (x and y):
            raise UserError(f"{path} needs both x_{name} and y_{name}, and has only one.")
        pairs[split] = x, y
    if not pairs:
        raise UserError(f"{path} has no x_train and y_train, only [{', '.join(members)}].")
    return pairs


def _layout(member: Member, given: str | None) -> str:
    shape = member.shape
    if (layouts := LAYOUTS.get(len(shape))) is None:
        raise UserError(f"{member} has shape {list(shape)}: give 2 to 4 axes, samples first.")
    if given is None and len(shape) == 2:
        return "NL"
    if given is None and (shape[1] <= FEW_CHANNELS) != (shape[-1] <= FEW_CHANNELS):
        return layouts[-2] if shape[1] <= FEW_CHANNELS else layouts[-1]
    if given is None and len(shape) == 3 and shape[1] == shape[2]:
        return "NHW"
    if given not in layouts:
        problem = f"does not fit dataset.layout={given}" if given else "can be read in several ways"
        raise UserError(
            f"{member} has shape {list(shape)}, which {problem}: set dataset.layout to "
            f"{' or '.join(layouts)} (N samples, C channels, H height, W width, L length)."
        )
    return given


def _dtype(member: Member) -> torch.dtype:
    return torch.uint8 if values_of(member) == "pixels" else torch.float32


def _converted(array: np.ndarray, member: Member, first: int) -> Tensor:
    if array.dtype == np.uint8:
        return torch.from_numpy(np.ascontiguousarray(array))
    with np.errstate(over="ignore"):
        floats = np.ascontiguousarray(array, np.float32)
    finite = np.isfinite(floats).reshape(len(floats), -1).all(1)
    if not finite.all():
        raise UserError(
            f"{member} has NaN or an infinite value in sample {first + finite.argmin()}: "
            "fill it in, or drop that sample."
        )
    return torch.from_numpy(floats)
