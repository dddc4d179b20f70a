"""Files with a row for each sample: its inputs, which are numbers or texts, and its targets."""

import csv
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from bayesnas.data.dataset import Source, Split, class_number
from bayesnas.data.folder import entries_of
from bayesnas.data.labels import checked_rows, name_labels
from bayesnas.data.settings import Data
from bayesnas.data.split_names import name_splits
from bayesnas.data.tables.column_names import plain_name
from bayesnas.data.tables.header import find_header, header_with
from bayesnas.data.tables.text_table import read_lines, read_text_table
from bayesnas.errors import UserError

TABLES = (".csv", ".tsv")
UNREAD = (".json", ".jsonl", ".parquet", ".arrow", ".xls", ".xlsx", ".ods", ".gz", ".zip")
USUAL_TARGETS = ("label", "labels", "target", "class", "category", "sentiment", "y")
USUAL_TEXTS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("question", "sentence"), ("text",), ("sentence",), ("review",), ("content",)),
)
ROW_NAMES = ("id", "idx", "index", "unnamed: 0")  # these say where a row is, not what it holds


def split_files(settings: Data) -> dict[str, Path]:
    """A file is the training split. In a folder, the files are named for their splits."""
    if settings.path is None:
        raise UserError(f"dataset={settings.name} needs dataset.path, a file or a folder of them.")
    path = Path(settings.path)
    if not path.exists():
        raise UserError(f"{path} does not exist: check dataset.path.")
    files = {"train": path}
    if path.is_dir():
        found = [Path(entry.path) for entry in entries_of(path) if entry.is_file()]
        files = {}
        for file in found:  # one by one, as a README may lie beside them
            for split in name_splits([file.stem], str(path), settings.revision):
                if (other := files.setdefault(split, file)) != file:
                    raise UserError(f"{path} has both {other.name} and {file.name}: keep one.")
        if not files:
            raise UserError(f"{path} has no file named for a split, such as train.csv.")
    for file in files.values():
        if file.suffix.lower() in UNREAD:
            raise UserError(f"{file} is neither CSV, TSV nor plain text: save it as one of them.")
    return {split: files[split] for split in ("train", "validation", "test") if split in files}


def read_number_table(settings: Data, predicts: str) -> Source:
    source, inputs = read_labelled(settings, predicts, texts=False)
    values = torch.from_numpy(inputs.astype(np.float32))
    train, validation, test = (
        part and Split(values[part.inputs[:, 0]], part.targets)  # type: ignore[index]
        for part in (source.train, source.validation, source.test)
    )
    return source._replace(train=train, validation=validation, test=test)


def read_labelled(settings: Data, predicts: str, *, texts: bool) -> tuple[Source, np.ndarray]:
    """The inputs of all files, `[rows, columns]`, and a source whose inputs are row numbers."""
    files = split_files(settings)
    inputs, targets = _chosen(next(iter(files.values())), settings, texts)
    if predicts == "class" and len(targets) > 1:
        raise UserError("Several dataset.targets need loss=mse, or loss=bce for labels of 0 and 1.")
    if len(files) > 1 and "test" in files and not _has(files["test"], targets[0], settings):
        del files["test"]  # competitions keep its labels to themselves
    words = [*(inputs if texts else ()), *(targets if predicts == "class" else ())]
    classes: list[str] = [] if predicts == "class" else targets
    parts: list[np.ndarray] = []
    splits = {}
    for split, file in files.items():
        names = [*inputs, *targets]
        read = read_text_table(file, names, settings.encoding, settings.decimal, words=words)
        if predicts == "class":
            labels, indices = name_labels(read[targets[0]], str(file))
            classes = classes or labels
            numbers = {name: number for number, name in enumerate(classes)}
            own = np.array([class_number(name, numbers, str(file)) for name in labels])[indices]
        else:
            own = checked_rows(np.stack([read[name] for name in targets], 1), predicts, str(file))
        rows = sum(map(len, parts)) + torch.arange(len(own))
        splits[split] = Split(rows[:, None], torch.from_numpy(own))
        parts.append(np.stack([read[name] for name in inputs], 1))
    source = Source(
        classes,
        splits.get("train"),
        splits.get("validation"),
        splits.get("test"),
        values="text" if texts else "raw",
        fingerprint=digest_of(files),
        numbered=all(re.fullmatch(r"-?\d+", name) for name in classes),
        predicts=predicts,
        columns=tuple(inputs),
    )
    return source, np.concatenate(parts)


def digest_of(files: dict[str, Path]) -> str:
    digests = {split: hashlib.sha256(f.read_bytes()).hexdigest() for split, f in files.items()}
    return str(digests)


def _chosen(file: Path, settings: Data, texts: bool) -> tuple[list[str], list[str]]:
    """The columns of inputs and of targets."""
    given, lines = list(map(plain_name, settings.targets)), read_lines(file, settings.encoding)
    try:
        header = find_header(file, lines, given, True) if given else None
        header = header or header_with(lines, USUAL_TARGETS)
    except csv.Error as error:
        raise UserError(f"{file} is not a table: {error}.") from error
    if header is None:
        raise UserError(
            f"{file} has no column called {', '.join(USUAL_TARGETS)}: name the columns in its "
            "first line, and set 'dataset.targets=[NAME]'."
        )
    names = [name for name in header.names if name and name not in settings.inputs]
    targets = given or [name for name in names if name.casefold() in USUAL_TARGETS]
    if not given and len(targets) != 1:
        raise UserError(
            f"Which of {_listed(names)} in {file} are the targets? Set 'dataset.targets=[NAME]'."
        )
    others = [name for name in names if name not in targets and name.casefold() not in ROW_NAMES]
    inputs = settings.inputs or (_usual_texts(others) if texts else others)
    if not inputs or (texts and len(inputs) > 2):
        wanted = "the text, or the pair of texts" if texts else "the inputs"
        raise UserError(
            f"Which of {_listed(header.names)} in {file} are {wanted}? Set 'dataset.inputs=[NAME]'."
        )
    return inputs, targets


def _usual_texts(names: list[str]) -> list[str]:
    folded = {name.casefold(): name for name in names}
    usual = next((group for group in USUAL_TEXTS if folded.keys() >= set(group)), ())
    return [folded[name] for name in usual] or (names if len(names) == 1 else [])


def _has(file: Path, name: str, settings: Data) -> bool:
    return header_with(read_lines(file, settings.encoding), [name.casefold()]) is not None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20])
