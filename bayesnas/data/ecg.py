"""The single-lead ECG records of the PhysioNet/CinC Challenge 2017."""

import csv
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.data.dataset import Augmentation, Source, Split
from bayesnas.data.settings import Data
from bayesnas.errors import UserError

CLASSES = {"N": "Normal", "A": "AF", "O": "Other", "~": "Noisy"}
LABEL_FILES = ("REFERENCE-v3.csv", "REFERENCE.csv")  # the final revision first
WINDOW = 3000  # samples, which is 10 seconds


def read_ecg(root: Path, settings: Data) -> Source:
    folder = Path(settings.path or root / "training2017")
    names, labels = _labels(folder)
    files = [folder / f"{name}.mat" for name in names]
    split = read_records(files, labels)
    fingerprint = zlib.crc32(repr([names, labels.tolist(), split.inputs.shape]).encode())
    if settings.revision > 1:
        # Of the files, as standardised values may round otherwise on another machine.
        for file in files:
            fingerprint = zlib.crc32(file.read_bytes(), fingerprint)
    return Source(
        list(CLASSES.values()),
        split,
        augmentation=Augmentation(shift=1 / 8),
        values="ecg",
        fingerprint=str(fingerprint),
        f1_classes=(0, 1, 2),
    )


def read_records(files: Sequence[Path], labels: Tensor) -> Split:
    windows = [cut_windows(_read_record(file)) for file in files]
    records = torch.repeat_interleave(torch.tensor([len(part) for part in windows]))
    return Split(torch.cat(windows)[..., None], labels[records], records)


def cut_windows(record: Tensor) -> Tensor:
    """The fewest evenly spread windows that cover the standardised record."""
    std, mean = torch.std_mean(record, correction=0)
    record = (record - mean) / (std if std > 0 else 1)
    record = functional.pad(record, (0, max(0, WINDOW - len(record))))
    starts = torch.linspace(0, len(record) - WINDOW, -(-len(record) // WINDOW)).round().long()
    return record.unfold(0, WINDOW, 1)[starts]


def _read_record(file: Path) -> Tensor:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        (lead,) = loadmat(file, appendmat=False)["val"]
        return torch.from_numpy(lead.astype("float32"))
    except (OSError, ValueError, TypeError, KeyError, IndexError, MatReadError) as error:
        raise UserError(f"{file} is missing, or is not a one-lead ECG record.") from error


def _labels(folder: Path) -> tuple[list[str], Tensor]:
    file = next((folder / name for name in LABEL_FILES if (folder / name).is_file()), None)
    if file is None:
        raise UserError(
            f"{folder} has no REFERENCE.csv: unpack training2017.zip of the PhysioNet Challenge "
            "2017 in data_root, or set dataset.path to its folder."
        )
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    rows = sorted(row for row in csv.reader(lines) if row)
    for row in rows or [[]]:
        if len(row) != 2 or row[1] not in CLASSES:
            raise UserError(f"{file} has the line {','.join(row)!r}, not RECORD,N (or A, O, ~).")
    return [row[0] for row in rows], torch.tensor([list(CLASSES).index(row[1]) for row in rows])
