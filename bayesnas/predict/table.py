"""Predictions as rows, and those as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from torch import nn

from bayesnas.data.scores import InOrder, predictions, probabilities

Row = Sequence[str]

# A spreadsheet would evaluate a cell that starts so, unless it is just a negative number.
FORMULA = re.compile(r"(?!-\d+(\.\d+)?(e[-+]\d+)?\Z)\s*[=+\-@]")


def header(predicts: str, classes: list[str]) -> Row:
    return ["class", "probability"] if predicts == "class" else classes


def answers(model: nn.Module, loader: InOrder) -> list[Row]:
    """For each sample: its class, the probability of each label, or its values."""
    dataset = loader.dataset
    if dataset.predicts == "class":
        chances, numbers = probabilities(model, loader)[0].max(1)
        pairs = zip(numbers.tolist(), chances.tolist(), strict=True)
        return [[dataset.classes[number], f"{chance:.4f}"] for number, chance in pairs]
    outputs = predictions(model, loader)
    values, form = (outputs.sigmoid(), ".4f") if dataset.predicts == "labels" else (outputs, ".7g")
    return [[format(value, form) for value in row] for row in values.tolist()]


def as_csv(rows: Iterable[Row]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_text, row) for row in rows)
    return text.getvalue()


def _text(cell: str) -> str:
    return f"'{cell}" if FORMULA.match(cell) else cell
