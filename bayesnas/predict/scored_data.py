"""Which data a finished run is scored on, and their targets as its network numbers them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from bayesnas.data.dataset import Source, Split, class_number
from bayesnas.data.load import split_source
from bayesnas.data.settings import Data
from bayesnas.data.split_names import SPLITS
from bayesnas.errors import UserError
from bayesnas.predict.settings import PredictCommand
from bayesnas.runs.origin import data_of_run


def read_as_run(given: Data, folder: Path) -> Data:
    """Other data mean what the run's did, unless told otherwise. Their encoding is their own."""
    earlier, _ = data_of_run(folder)
    return replace(
        given,
        layout=given.layout or earlier.layout,
        targets=given.targets or earlier.targets,
        length=given.length or earlier.length,
        ignore=earlier.ignore if given.ignore is None else given.ignore,
    )


def data_to_score(
    settings: PredictCommand, folder: Path, columns: Sequence[str]
) -> tuple[Data, str | None, bool]:
    """Their settings and root, and whether they are the run's own."""
    data, (earlier, earlier_root) = settings.dataset, data_of_run(folder)
    own = data.path is None and data.name in (None, earlier.name)
    if own and earlier.name is None:
        raise UserError(f"{folder} has no config.yaml to name its data: give dataset= or files=.")
    if not own:
        data = replace(read_as_run(data, folder), inputs=data.inputs or list(columns))
    return earlier if own else data, settings.data_root or earlier_root, own


def split_to_score(source: Source, data: Data, name: str, own_fingerprint: str | None) -> Split:
    """The run's own data are split as they were. Nothing is held out of other data."""
    if own_fingerprint is None:
        splits = source.train, source.validation, source.test or source.validation or source.train
    elif source.fingerprint == own_fingerprint:
        splits = split_source(source, data)
    else:
        raise UserError(
            "The run's data have changed, so its split cannot be made again: "
            f"give dataset={data.name} dataset.path= to score them as new data."
        )
    if (split := dict(zip(SPLITS, splits, strict=True))[name]) is None:
        raise UserError(f"The data have no {name} split: set split= to another.")
    return split


def renumbered(split: Split, source: Source, outputs: list[str], where: str) -> Split:
    """Classes go by name, and so do columns of targets if they have the outputs' names."""
    numbers = {name: number for number, name in enumerate(outputs)}
    if source.predicts == "class":
        rows = torch.tensor([class_number(name, numbers, where) for name in source.classes])
        return replace(split, targets=rows[split.targets])
    if len(source.classes) != len(outputs):
        raise UserError(f"{where} has {len(source.classes)} targets a sample, not {len(outputs)}.")
    if source.classes == outputs or set(source.classes) != set(outputs):
        return split
    return replace(split, targets=split.targets[:, list(map(source.classes.index, outputs))])
