"""From an array of labels to class names and numbers, or to rows of targets."""

import re
import unicodedata
from typing import Any

import numpy as np

from bayesnas.data.npz import Member
from bayesnas.errors import UserError

MAX_CLASSES = 100_000
FEW_CLASSES = 20  # this many values are classes, whatever they measure
NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?(e[-+]?[0-9]+)?")
NO_LABEL = re.compile(r"[nN]/[aA]|#[A-Z/0]+[!?]")  # a spreadsheet's errors too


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
                "numbers or strings. For regression, compress with loss=mse."
            )
        labels = labels.astype(np.int64)
    values, indices = np.unique(labels, return_inverse=True)
    if len(values) > MAX_CLASSES:
        raise UserError(f"{member} has {len(values):,} classes, over the limit of {MAX_CLASSES:,}.")
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "replace")
    return [unicodedata.normalize("NFC", str(value)) for value in values], indices


def name_labels(cells: np.ndarray, where: str) -> tuple[list[str], np.ndarray]:
    """As `read_labels`, for a column of a table. A class has the commonest of its spellings."""
    spellings, indices, counts = np.unique(cells, return_inverse=True, return_counts=True)
    names = [" ".join(unicodedata.normalize("NFC", name).split()) for name in spellings]
    keys: list[Any] = [unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in names]
    numeric = np.array([bool(NUMBER.fullmatch(key)) for key in keys])
    mostly_numbers = counts[numeric].sum() > len(cells) / 2
    for name, is_number, count in zip(names, numeric, counts, strict=True):
        if NO_LABEL.fullmatch(name) or (mostly_numbers and not is_number and count == 1):
            raise UserError(f"{where} has {name[:40]!r} among its labels: mend or drop that row.")
    if numeric.all():
        keys = [float(key.replace(",", ".")) for key in keys]
        if odd := [key for key in keys if not key.is_integer()]:
            raise UserError(
                f"{where} has the label {odd[0]}: labels are whole numbers or names. For "
                "regression, compress with loss=mse."
            )
        names = [str(int(key)) for key in keys]
    _, merged = np.unique(keys, return_inverse=True)
    commonest = {merged[index]: names[index] for index in counts.argsort(stable=True)}
    return [commonest[number] for number in sorted(commonest)], merged[indices]


def rows_for(classes: list[str], outputs: list[str]) -> list[int] | None:
    """Each class's place among a model's named `outputs`: by its name, or else by its number."""
    for known in outputs, list(map(str, range(len(outputs)))):
        rows = {name.casefold(): row for row, name in enumerate(known)}
        if all(name.casefold() in rows for name in classes):
            return [rows[name.casefold()] for name in classes]
    return None


def read_rows(member: Member, count: int, predicts: str) -> np.ndarray:
    """`[count, outputs]`, for regression or for multi-label data."""
    if member.shape[:1] != (count,) or len(member.shape) > 2 or member.dtype.kind in "SUcmMV":
        raise UserError(
            f"{member} is {member.dtype}{list(member.shape)}: give a number, or a row of them, for "
            f"each of {count} samples."
        )
    return checked_rows(member.load().reshape(count, -1), predicts, str(member))


def checked_rows(targets: np.ndarray, predicts: str, where: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        rows = targets.astype(np.float32)
    fit = np.isin(rows, (0, 1)) if predicts == "labels" else np.isfinite(rows)
    if not fit.all():
        wanted = "loss=bce takes 0 or 1" if predicts == "labels" else "give finite numbers"
        sample = fit.all(1).argmin()
        raise UserError(f"{where} has the target {targets[~fit][0]} in sample {sample}: {wanted}.")
    return rows


def check_not_quantities(names: list[str], counts: list[int], where: str) -> None:
    """Refuse numbered classes that look like measurements, such as ages or prices.

    Classes are numbered without gaps, or each has several samples. Measurements thin out.
    """
    values, single = [int(name) for name in names], counts.count(1)
    gaps = max(values) - min(values) >= len(values)
    if len(values) > FEW_CLASSES and single and (gaps or single > len(values) / 2):
        raise UserError(
            f"The labels of {where} look like quantities: {len(values):,} values from "
            f"{min(values)} to {max(values)}, of which {single:,} occur once. For regression, "
            "compress with loss=mse. If they are classes, save them as strings."
        )


def _from_one_hot(labels: np.ndarray, member: Member) -> np.ndarray:
    if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
        raise UserError(
            f"{member} has several values a sample, and is not one-hot. For multi-label data, "
            "compress with loss=bce."
        )
    return labels.argmax(1)
