"""Which line of a text table names its columns, and what separates them."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from bayesnas.data.tables.column_names import check_names, plain_name
from bayesnas.data.tables.numerals import is_numeral

# A comma comes last, as it may be a decimal mark or part of a name.
SEPARATORS = ";\t|,"
MOST_LINES = 200  # up to the header
MOST_NAME_LINES = 20  # a name in quotes may have line breaks


@dataclass
class TableHeader:
    names: list[str]
    separator: str
    line: int  # counted from 1
    end: int  # its last line
    commented: bool


def cells_of(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    """A `csv.reader`. A separator of one space stands for any run of spaces and tabs."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    ended = (f"{line}\n" for line in lines)
    return csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=strict)


def header_with(lines: Sequence[str], usual: Collection[str]) -> TableHeader | None:
    """The first line of several cells that has one of the `usual` names, in any letter case."""
    head = lines[:MOST_LINES]
    for index in range(len(head)):
        for reading in _readings(head, index, SEPARATORS):
            names = [name.casefold() for name in reading.names if name]
            if len(names) > 1 and any(name in usual for name in names):
                return reading
    return None


def find_header(
    file: Path, lines: Sequence[str], names: Sequence[str], words: bool = False
) -> TableHeader:
    """The last line before the values that has all of `names`, since a title may have them too.

    The values are numbers or, with `words`, anything.
    """
    declared = re.fullmatch(r'"?sep=(.)"?[;, ]*', lines[0], re.IGNORECASE)
    wanted, head = set(names), lines[:MOST_LINES]
    seen: list[TableHeader] = []
    for separators in [declared[1]] if declared else [SEPARATORS, " "]:
        found = None
        for index in range(bool(declared), len(head)):
            if found and index < found.end:
                continue
            if found and _has_values(head[index], found, names, words):
                break
            readings = list(_readings(head, index, separators))
            found = next((x for x in readings if wanted <= set(x.names)), found)
            seen += readings
        if found:
            break
    header = found or max(seen, key=lambda x: _likeness(x, names), default=None)
    header = header or TableHeader([], ";", 1, 1, False)
    check_names(file, names, header.names, f"Line {header.line}, taken as the header, has")
    return header


def _readings(lines: Sequence[str], index: int, separators: str) -> Iterator[TableHeader]:
    """The ways to read a line as a header. NumPy and MATLAB write it as a comment."""
    line = lines[index]
    bare = re.sub(r"^ *[#%]+ *", "", line)
    texts = [bare] if separators == " " or bare == line else [bare, line]
    present = [mark for mark in separators if mark in re.sub(r'"[^"]*"', "", line)]
    for separator in present or separators[:1]:
        for text in texts:
            reader = cells_of([text, *islice(lines, index + 1, index + MOST_NAME_LINES)], separator)
            if any(names := [plain_name(name) for name in next(reader)]):
                yield TableHeader(
                    names, separator, index + 1, index + reader.line_num, text != line
                )


def _has_values(line: str, header: TableHeader, names: Sequence[str], words: bool) -> bool:
    row = zip(header.names, next(cells_of([line], header.separator)), strict=False)
    cells = [plain_name(cell) for name, cell in row if name in names]
    filled = len(cells) == len(names) and all(cell and cell not in names for cell in cells)
    return any(map(is_numeral, cells)) or (words and filled)


def _likeness(header: TableHeader, names: Sequence[str]) -> tuple[int, bool, int]:
    """Of the lines that lack a name, the message shows the one most like a header."""
    folded = {name.lower() for name in header.names if name}
    delimited = header.separator != " " and len(folded) > 1
    words = sum(not is_numeral(name) for name in folded)
    return len(folded & {name.lower() for name in names}), delimited and words > 0, words
