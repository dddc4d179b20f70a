"""From an array of labels to class names and numbers."""

import unicodedata

import numpy as np

from bayesnas.data.npz import Member
from bayesnas.errors import UserError

MAX_CLASSES = 100_000
FEW_CLASSES = 20  # this many values are classes, whatever they measure


def read_labels(member: Member, count: int) -> tuple[list[str], np.ndarray]:
    """The names that occur, numbers in numeric order, and each sample's index among them."""
    if member.shape[:1] != (count,) or len(member.shape) > 2:
        raise UserError(
            f"{member} has shape {list(member.shape)}: give one label for each of {count} samples."
        )
    labels = member.load()
    if labels.ndim == 2:
        labels = labels[:, 0] if labels.shape[1] == 1 else _from_one_hot(labels, member)
    if labels.dtype.kind == "f":
        if len(odd := np.flatnonzero(~np.isfinite(labels) | (labels != labels.round()))):
            raise UserError(
                f"{member} has the label {labels[odd[0]]} at index {odd[0]}: labels are whole "
                "numbers or strings. For regression, use the Python API with loss='mse'."
            )
        labels = labels.astype(np.int64)
    values, indices = np.unique(labels, return_inverse=True)
    if len(values) > MAX_CLASSES:
        raise UserError(f"{member} has {len(values):,} classes, over the limit of {MAX_CLASSES:,}.")
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "replace")
    return [unicodedata.normalize("NFC", str(value)) for value in values], indices


def check_not_quantities(names: list[str], counts: list[int], where: str) -> None:
    """Refuse numbered classes that look like measurements, such as ages or prices.

    Classes are numbered without gaps, or each has several samples. Measurements thin out.
    """
    values, single = [int(name) for name in names], counts.count(1)
    gaps = max(values) - min(values) >= len(values)
    if len(values) > FEW_CLASSES and single and (gaps or single > len(values) / 2):
        raise UserError(
            f"The labels of {where} look like quantities: {len(values):,} values from "
            f"{min(values)} to {max(values)}, of which {single:,} occur once. For regression, use "
            "the Python API with loss='mse'. If they are classes, save them as strings."
        )


def _from_one_hot(labels: np.ndarray, member: Member) -> np.ndarray:
    if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
        raise UserError(
            f"{member} has several values a sample, and is not one-hot. For multi-label data, "
            "use the Python API with loss='bce'."
        )
    return labels.argmax(1)
