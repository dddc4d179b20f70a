"""The samples to score or to classify, prepared as the run's training data were."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch

from bayesnas.data.arrays import read_samples, values_of
from bayesnas.data.dataset import Augmentation, Dataset, Split, class_number
from bayesnas.data.ecg import read_records
from bayesnas.data.folder import image_files
from bayesnas.data.images import stream_images
from bayesnas.data.load import read_source, split_source
from bayesnas.data.npz import read_members
from bayesnas.data.samples import sized
from bayesnas.data.split_names import SPLITS
from bayesnas.errors import UserError
from bayesnas.predict.archive import Exported
from bayesnas.predict.settings import PredictCommand
from bayesnas.runs.origin import data_of_run

KINDS = {"pixels": "images or uint8 arrays", "raw": "arrays other than uint8", "ecg": "ECG records"}


def labelled(exported: Exported, settings: PredictCommand, folder: Path) -> Dataset:
    """The run's own data are split as they were. Nothing is held out of other data."""
    data, root = settings.dataset, settings.data_root
    earlier, earlier_root = data_of_run(folder)
    own = data.path is None and data.name in (None, earlier.name)
    if own and earlier.name is None:
        raise UserError(f"{folder} has no config.yaml to name its data: give dataset= or files=.")
    data = earlier if own else replace(data, layout=data.layout or earlier.layout)
    source = read_source(data, root or earlier_root)
    if own and source.fingerprint != exported.data_fingerprint:
        raise UserError(
            "The run's data have changed, so its split cannot be made again: "
            f"give dataset={data.name} dataset.path= to score them as new data."
        )
    if own:
        splits = split_source(source, data)
    else:
        splits = source.train, source.validation, source.test or source.validation or source.train
    split = dict(zip(SPLITS, splits, strict=True))[settings.split]
    if split is None:
        raise UserError(f"The data have no {settings.split} split: set split= to another.")
    where = data.path or str(data.name)
    numbers = {name: number for number, name in enumerate(exported.classes)}
    dataset = _prepared(exported, split, source.values, where)
    renumber = torch.tensor([class_number(name, numbers, where) for name in source.classes])
    split = replace(dataset.train, targets=renumber[split.targets])
    return replace(dataset, train=split, f1_classes=source.f1_classes)


def unlabelled(
    exported: Exported, paths: Sequence[str], layout: str | None
) -> Iterator[tuple[list[str], Dataset]]:
    """Each run of files of one kind, with a name for each of its samples or records."""
    files = [file for path in paths for file in _files(Path(path).expanduser(), exported.values)]
    for kind, group in groupby(files, _kind):
        names = list(group)
        blank = torch.zeros(len(names), dtype=torch.int64)
        if kind == ".npz":
            yield from (_array(exported, Path(name), layout) for name in names)
        elif kind == ".mat":
            split = read_records([Path(name) for name in names], blank)
            yield names, _prepared(exported, split, "ecg", names[0])
        else:
            yield names, _prepared(exported, Split(stream_images(names), blank), "pixels", names[0])


def _files(path: Path, values: str) -> list[str]:
    if not path.is_dir():
        return [str(path)]
    files = sorted(map(str, path.glob("[!.]*.mat"))) if values == "ecg" else list(image_files(path))
    if not files:
        raise UserError(f"{path} holds no {'.mat records' if values == 'ecg' else 'images'}.")
    return files


def _kind(file: str) -> str:
    suffix = Path(file).suffix.lower()
    return suffix if suffix in (".npz", ".mat") else "image"


def _array(exported: Exported, file: Path, layout: str | None) -> tuple[list[str], Dataset]:
    members = read_members(file)
    member = members.get("x") or members.get("x_test")
    if member is None and len(members) != 1:
        raise UserError(f"{file} has [{', '.join(members)}]: name the array to classify x.")
    member = member or next(iter(members.values()))
    inputs = read_samples(member, layout, stream=True)
    split = Split(inputs, torch.zeros(member.shape[0], dtype=torch.int64))
    names = [f"{file}[{index}]" for index in range(member.shape[0])]
    return names, _prepared(exported, split, values_of(member), str(member))


def _prepared(exported: Exported, split: Split, values: str, where: str) -> Dataset:
    """The split is the data set's `train`. It is not standardised, as the network does that."""
    if values != exported.values:
        raise UserError(
            f"The run was trained on {KINDS[exported.values]}, and {where} is on another scale: "
            "give the same kind of data."
        )
    mean, std, shape = torch.zeros(1), torch.ones(1), exported.shape
    split = sized(split, shape, exported.framing)
    dataset = Dataset(
        where, exported.classes, split, None, None, mean, std, Augmentation(), shape, shape
    )
    return replace(dataset, framing=exported.framing)
