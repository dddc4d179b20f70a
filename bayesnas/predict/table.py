"""Predictions as CSV."""

import csv
import io
import re
from collections.abc import Iterable

# A spreadsheet would evaluate a cell that starts so, unless it is just a negative number.
FORMULA = re.compile(r"(?!-\d+\Z)\s*[=+\-@]")


def as_csv(rows: Iterable[tuple[str, str, float]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["file", "class", "probability"])
    writer.writerows([_text(file), _text(name), f"{chance:.4f}"] for file, name, chance in rows)
    return text.getvalue()


def _text(cell: str) -> str:
    return f"'{cell}" if FORMULA.match(cell) else cell
