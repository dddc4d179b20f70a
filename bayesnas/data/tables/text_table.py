"""Named columns of numbers or words from a CSV file, or other delimited text."""

import csv
import re
from collections.abc import Collection, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from bayesnas.data.tables.column_names import plain_name
from bayesnas.data.tables.header import SEPARATORS, TableHeader, cells_of, find_header
from bayesnas.data.tables.numerals import decimal_marks, is_numeral, read_numbers
from bayesnas.errors import UserError

Cells = dict[int, list[str]]  # by line

# Two cells that were one number, until its comma was taken for a separator.
SPLIT_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}(\.\d*)?")
SPLIT_DECIMAL = re.compile(r"[-+]?\d+,\d+(\.\d*)?")
QUOTED = re.compile(r'"((?:[^"]|"")*)"')
MISSING = ("", "#N/A", "NaN", "nan", "NULL")  # as spreadsheets, pandas and databases write it


def read_text_table(
    file: Path,
    names: Sequence[str],
    encoding: str,
    decimal: str | None,
    ragged: bool = False,
    words: Collection[str] = (),
) -> dict[str, np.ndarray]:
    """Those of `names` that are among `words` stay text."""
    lines = read_lines(file, encoding)
    try:
        header = find_header(file, lines, [plain_name(name) for name in names], bool(words))
        tabbed = _tabbed_rows(lines, header) if words else None
        rows = tabbed or _rows(file, lines, header, strict=bool(words))
    except csv.Error as error:
        raise UserError(f"{file} is not a table: {error}.") from error
    places = {name: header.names.index(plain_name(name)) for name in names}
    chosen = pd.DataFrame(
        {name: ["".join(row[n : n + 1]) for row in rows.values()] for name, n in places.items()},
        index=list(rows),
        dtype=str,
    )
    filled = chosen != ""
    if empty := [name for name in names if not filled[name].any()]:
        raise UserError(f"{file} has no values under {', '.join(empty)}.")
    ends = {name: chosen.index[filled[name]][-1] for name in names}
    last = max(ends.values())
    numeric = {name: place for name, place in places.items() if name not in words}
    _check_widths(file, {n: row for n, row in rows.items() if n <= last}, header, numeric)
    shown = cache(lambda: decimal_marks(cell for row in rows.values() for cell in row))
    columns = {name: chosen[name].loc[: end if ragged else last] for name, end in ends.items()}
    return {
        name: _words(file, cells)
        if name in words
        else read_numbers(file, cells, decimal, header.separator, shown)
        for name, cells in columns.items()
    }


def read_lines(file: Path, encoding: str) -> list[str]:
    advice = "set dataset.encoding= to its encoding, such as cp1252 or utf-16, or save it as UTF-8"
    refusal = UserError(f"{file} is not {encoding.upper()} text: {advice}.")
    try:
        text = file.read_text(encoding=encoding).removeprefix("\N{BYTE ORDER MARK}")
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeError as error:
        raise refusal from error
    except LookupError as error:
        raise UserError(f"dataset.encoding={encoding} is unknown: try cp1252 or utf-16.") from error
    if text.count("\0") > len(text) / 10:  # UTF-16 without a byte-order mark is valid UTF-8
        raise refusal
    if not text.strip(SEPARATORS + " \n"):
        raise UserError(f"{file} is empty.")
    return text.split("\n")


def _words(file: Path, cells: pd.Series) -> np.ndarray:
    if len(missing := cells.index[cells.isin(MISSING)]):
        raise UserError(f"{file}, line {missing[0]}, column {cells.name}: the value is missing.")
    return cells.to_numpy(object)


def _tabbed_rows(lines: list[str], header: TableHeader) -> Cells | None:
    """If every line is a whole row. Files with tabs often leave quotation marks as they are."""
    if header.separator != "\t":
        return None
    rows = {
        number: [cell.strip() for cell in line.split("\t")]
        for number, line in enumerate(lines[header.end :], header.end + 1)
        if line.strip()
    }
    if any(len(row) != len(header.names) for row in rows.values()):
        return None
    return {number: list(map(_unquoted, row)) for number, row in rows.items()}


def _unquoted(cell: str) -> str:
    quoted = QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell


def _rows(file: Path, lines: list[str], header: TableHeader, strict: bool) -> Cells:
    """The cells below the header, without blank lines and comments.

    In a column of words, only `strict` shows that a stray quotation mark has joined rows.
    """
    reader = cells_of([*lines[header.end :], ""], header.separator, strict)
    rows: Cells = {}
    line = header.end + 1
    while True:
        try:
            row = next(reader)
        except StopIteration:
            return rows
        except csv.Error as error:
            raise UserError(
                f"{file} is not a table from line {line} on: {error}. A text with quotation marks "
                "must be in quotes, with its own doubled."
            ) from error
        if reader.line_num > len(lines) - header.end and row:  # it swallowed the added last line
            raise UserError(
                f"{file} is not a table: a quotation mark on line {line} is not closed."
            )
        cells = [cell.strip() for cell in row]
        if any(cells) and not (header.commented and re.match("[#%](?![A-Z/0]+[!?]?$)", cells[0])):
            rows[line] = cells  # which may begin with a spreadsheet's #N/A
        line = header.end + reader.line_num + 1


def _check_widths(file: Path, rows: Cells, header: TableHeader, places: dict[str, int]) -> None:
    """Refuse a row whose values may stand under the wrong names."""
    width, shortest = len(header.names), min(map(len, rows.values()))
    named = max(n for n, name in enumerate(header.names, 1) if name)
    # After `#`, a separator may start a column of row numbers, or be part of the comment mark.
    shifted = header.commented and not header.names[0] and max(map(len, rows.values())) < named
    for line, row in rows.items():
        if shifted:
            advice = "Remove the comment mark and the separator after it."
        elif header.separator == " " and len(row) != width:
            advice = "Between spaces no value may be missing, and a name with a space needs quotes."
        elif any(row[named:]):
            advice = (
                "Name every column. Texts with the separator and numbers with thousands separators "
                "need quotes, and decimal commas need semicolons between the columns."
            )
        elif header.separator == "," and (number := _split_number(row, width, shortest, places)):
            advice = (
                f"{number} may be one number or two. Put a number with a comma in quotes, or give "
                "every line as many cells as the header."
            )
        else:
            continue
        raise UserError(
            f"{file}, line {line}: there are {len(row)} cells, and the header has {width}. {advice}"
        )


def _split_number(row: list[str], width: int, shortest: int, places: dict[str, int]) -> str | None:
    """Two cells of a long row that would also make sense as one."""
    if len(row) <= min(width, shortest) or not places:
        return None
    pattern = SPLIT_DECIMAL if len(row) > max(width, shortest) else SPLIT_THOUSANDS
    for index, pair in enumerate(pairwise(row[: max(places.values()) + 2])):
        if pattern.fullmatch(number := ",".join(pair)):
            joined = [*row[:index], number, *row[index + 2 :]]
            if all(is_numeral("".join(joined[n : n + 1])) for n in places.values()):
                return number
    return None
