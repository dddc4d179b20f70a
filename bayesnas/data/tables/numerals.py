"""Numbers from text, where a point or a comma may mark decimals or thousands."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from bayesnas.errors import UserError

MARKS = {"point": ".", "comma": ","}
SPACERS = "' \N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
SIGN = "[-+\N{MINUS SIGN}]?"
NUMERAL = re.compile(rf"{SIGN}[.,]?[0-9][0-9.,{SPACERS}]*(?:[eE]{SIGN}[0-9]+)?")
AMBIGUOUS = re.compile(rf"{SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}")
DECIMAL = re.compile(rf"{SIGN}\d*([.,])\d+(?:[eE]{SIGN}\d+)?")
ADVICE = "Set dataset.decimal=point or dataset.decimal=comma, and the other is read as thousands."


def is_numeral(text: str) -> bool:
    return NUMERAL.fullmatch(text.strip()) is not None


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """The marks that somewhere cannot stand for thousands."""
    matches = (DECIMAL.fullmatch(text) for text in texts if not AMBIGUOUS.fullmatch(text))
    return {match[1] for match in matches if match}


def read_numbers(
    file: Path, texts: pd.Series, decimal: str | None, separator: str, shown: Callable[[], set[str]]
) -> np.ndarray:
    """`texts` is a named column, indexed by line. `shown` gives the file's `decimal_marks`.

    Thousands separators are read only if `decimal` says which mark is not one.
    """
    plain = texts.str.replace("\N{MINUS SIGN}", "-")
    if decimal is None:
        mark = _decimal_mark(file, texts, separator, shown)
    else:
        mark = MARKS[decimal]
        others = f"[{'.,'.replace(mark, '')}{SPACERS}]"
        grouped = plain.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(?:{others}\d{{3}})+(?:[{mark}]\d*)?")
        plain = plain.mask(grouped, plain.str.replace(others, "", regex=True))
    plain = plain.str.translate(str.maketrans(".,", ",.")) if mark == "," else plain
    bad = ~np.isfinite(pd.to_numeric(plain, errors="coerce").to_numpy(float))
    if bad.any():
        text = texts[bad].iloc[0]
        fault = f"{text[:40]!r} is not a finite number" if text else "the value is missing"
        if is_numeral(text) and "e" not in text.lower():
            fault += f" with a decimal {decimal}" if decimal else f". {ADVICE[:-1]}"
        raise UserError(f"{_place(file, texts[bad])}: {fault}.")
    return np.array(plain.tolist(), dtype=float)  # to_numeric may be off in the last digits


def _decimal_mark(
    file: Path, texts: pd.Series, separator: str, shown: Callable[[], set[str]]
) -> str:
    """The column's own numbers decide, then the rest of the file, then the separator."""
    marked = texts[texts.str.contains("[.,]")]
    marked = marked[marked.str.fullmatch(NUMERAL.pattern)]
    used = {mark for mark in ".," if marked.str.contains(mark, regex=False).any()}
    if not used:
        return "."
    unclear = marked.str.fullmatch(AMBIGUOUS.pattern)
    if len(used) == 1:
        (mark,) = used
        if not unclear.all() or shown() == used:
            return mark
        # A program that pads 1.2 to 1.200 would not write 950 beside it.
        padded = marked.str.endswith("0").any() and texts.str.fullmatch(r"-?[1-9]\d*").any()
        usual = "," if separator == ";" else "."
        if not shown() and mark == usual and (separator == "," or not padded):
            return mark
    odd = marked[unclear] if unclear.any() else marked[marked.str.contains(",")]
    raise UserError(
        f"{_place(file, odd)}: a point or a comma may mark decimals or thousands here, as in "
        f"{odd.iloc[0][:40]!r}. {ADVICE}"
    )


def _place(file: Path, texts: pd.Series) -> str:
    return f"{file}, line {texts.index[0]}, column {texts.name}"
