"""The samples to score or to classify, prepared as the run's training data were."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from bayesnas.data.arrays import read_samples, values_of
from bayesnas.data.columns import TABLES
from bayesnas.data.dataset import Augmentation, Dataset, Split
from bayesnas.data.ecg import read_records
from bayesnas.data.folder import image_files
from bayesnas.data.images import stream_images
from bayesnas.data.load import read_source
from bayesnas.data.masks import for_outputs
from bayesnas.data.npz import read_members
from bayesnas.data.samples import sized
from bayesnas.data.settings import Data
from bayesnas.data.tables.text_table import read_text_table
from bayesnas.errors import UserError
from bayesnas.predict.archive import Exported
from bayesnas.predict.scored_data import data_to_score, renumbered, split_to_score
from bayesnas.predict.settings import PredictCommand

KINDS = {
    "pixels": "images or uint8 arrays",
    "raw": "tables or arrays other than uint8",
    "ecg": "ECG records",
}


def labelled(exported: Exported, settings: PredictCommand, folder: Path) -> Dataset:
    data, root, own = data_to_score(settings, folder, exported.columns)
    if (data.name == "masks") != (exported.predicts == "masks"):
        raise UserError(f"The run's network does not predict what dataset={data.name} holds.")
    source = read_source(data, root, exported.predicts, exported.shape)
    split = split_to_score(source, data, settings.split, exported.data_fingerprint if own else None)
    where = data.path or str(data.name)
    dataset = _prepared(exported, split, source.values, where)
    if exported.predicts == "masks":
        return for_outputs(replace(dataset, classes=source.classes), len(exported.classes))[0]
    split = renumbered(dataset.train, source, exported.classes, where)
    return replace(dataset, train=split, f1_classes=source.f1_classes)


def unlabelled(
    exported: Exported, paths: Sequence[str], data: Data
) -> Iterator[tuple[list[str], Dataset]]:
    """Each run of files of one kind, with a name for each of its samples or records."""
    files = [file for path in paths for file in _files(Path(path).expanduser(), exported.values)]
    for kind, group in groupby(files, _kind):
        names = list(group)
        blank = torch.zeros(len(names), dtype=torch.int64)
        if kind == ".npz":
            yield from (_array(exported, Path(name), data.layout) for name in names)
        elif kind == "table":
            yield from (_table(exported, Path(name), data) for name in names)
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
    return suffix if suffix in (".npz", ".mat") else "table" if suffix in TABLES else "image"


def _table(exported: Exported, file: Path, data: Data) -> tuple[list[str], Dataset]:
    if not (columns := data.inputs or list(exported.columns)):
        raise UserError(f"The run has no names of columns to find in {file}: set dataset.inputs.")
    read = read_text_table(file, columns, data.encoding, data.decimal)
    inputs = torch.from_numpy(np.stack(list(read.values()), 1)).float()
    split = Split(inputs, torch.zeros(len(inputs), dtype=torch.int64))
    names = [f"{file}[{index}]" for index in range(len(inputs))]
    return names, _prepared(exported, split, "raw", str(file))


def _array(exported: Exported, file: Path, layout: str | None) -> tuple[list[str], Dataset]:
    members = read_members(file)
    member = members.get("x") or members.get("x_test")
    if member is None and len(members) != 1:
        raise UserError(f"{file} has [{', '.join(members)}]: name the array to classify x.")
    member = member or next(iter(members.values()))
    inputs = read_samples(member, layout, stream=True, flat=len(exported.shape) == 1)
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
    return replace(dataset, framing=exported.framing, predicts=exported.predicts)
