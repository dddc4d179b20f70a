"""Named columns of numbers from a CSV or MAT file."""

import difflib
import hashlib
import io
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io

from bayesnas.errors import UserError

Columns = dict[str, np.ndarray]

MAX_BYTES = 50 * 10**6
MAX_MATRIX_COLUMNS = 100
# A comma comes last, as it may be a decimal mark or part of a name.
SEPARATORS = ";\t|,"
THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"


def read_table(path: str | os.PathLike[str], names: Sequence[str]) -> Columns:
    """The columns `names` as finite float64 vectors of one length.

    Other columns may hold anything, and may be longer. Column 2 of a MAT matrix `X` is `X_2`.
    """
    file = Path(path).expanduser()
    if not file.is_file():
        raise UserError(f"{file} is not a file: set dataset.path= to a CSV or MAT file.")
    if (size := file.stat().st_size) > MAX_BYTES:
        raise _too_large(file, size)
    read = _read_mat if file.suffix.lower() == ".mat" else _read_csv
    columns = read(file, names)
    if len({len(values) for values in columns.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(values)}" for name, values in columns.items())
        raise UserError(f"The columns of {file} differ in length: {lengths}.")
    return columns


def fingerprint(columns: Mapping[str, np.ndarray]) -> str:
    """Tells a run's data from other data."""
    return " ".join(hashlib.sha256(values.tobytes()).hexdigest() for values in columns.values())


def _too_large(file: Path, size: int) -> UserError:
    return UserError(
        f"{file} holds {size / 1e6:,.1f} MB, and the limit is {MAX_BYTES / 1e6:.0f} MB: "
        "save only the columns and rows that you need."
    )


def _check_names(file: Path, names: Sequence[str], present: Sequence[str], lead: str) -> None:
    for name in names:
        if present.count(name) > 1:
            raise UserError(f"{file} has two columns named {name}: rename one.")
        if name not in present:
            listed = ", ".join(repr(other[:40]) for other in present[:20]) or "none"
            folded = {other.lower(): other for other in present if other not in names}
            close = difflib.get_close_matches(name.lower(), folded, n=1)
            advice = f" Did you mean {folded[close[0]]}?" if close else ""
            raise UserError(f"{file} has no column {name}. {lead} {listed}.{advice}")


def _read_csv(file: Path, names: Sequence[str]) -> Columns:
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text: save it as CSV UTF-8, or as .mat.") from error
    first = next((n for n, line in enumerate(lines) if line.strip(SEPARATORS + " ")), None)
    if first is None:
        raise UserError(f"{file} is empty.")
    unquoted = re.sub(r'"[^"]*"', "", lines[first])
    separator = next((mark for mark in SEPARATORS if mark in unquoted), None)
    cells = _cells(file, lines, first, separator or ";")
    header, cells = cells.iloc[0].str.strip().tolist(), cells.iloc[1:]
    _check_names(file, names, header, f"Line {first + 1}, which must be the header, has")
    cells = cells[(cells != "").any(axis=1)]
    chosen = pd.DataFrame({name: cells[header.index(name)].str.strip() for name in names})
    filled = chosen.index[(chosen != "").any(axis=1)]
    if filled.empty:
        raise UserError(f"{file} has no values under {', '.join(names)}.")
    chosen = chosen.loc[: filled[-1]]
    decimal_comma = _has_decimal_commas(file, chosen, separator)
    return {name: _numbers(file, name, chosen[name], decimal_comma) for name in names}


def _cells(file: Path, lines: list[str], first: int, separator: str) -> pd.DataFrame:
    """The text of every cell from line `first` on, indexed by the number of its line."""
    text = io.StringIO("\n".join(line.rstrip(separator + " ") for line in lines))
    try:
        cells = pd.read_csv(
            text,
            sep=separator,
            header=None,
            skiprows=first,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        cause = str(error).rpartition(": ")[2].strip()
        raise UserError(
            f"{file} is not a table ({cause}). Its first line must name every column, "
            "and decimal commas need semicolons between the columns."
        ) from error
    return cells.set_axis(cells.index + first + 1)


def _has_decimal_commas(file: Path, cells: pd.DataFrame, separator: str | None) -> bool:
    texts = cells.stack()
    commas = texts[texts.str.contains(r"\d,\d")]
    if commas.empty:
        return False
    mixed = texts.str.contains(".", regex=False).any()
    if mixed or (separator != ";" and commas.str.fullmatch(THOUSANDS).all()):
        line, name = commas.index[0]
        raise UserError(
            f"{file}, line {line}, column {name}: the comma in {commas.iloc[0][:40]!r} may mark "
            "decimals or thousands. Write decimal points, and no thousands separators."
        )
    return True


def _numbers(file: Path, name: str, texts: pd.Series, decimal_comma: bool) -> np.ndarray:
    plain = texts.str.replace("\N{MINUS SIGN}", "-")
    plain = plain.str.replace(",", ".") if decimal_comma else plain
    bad = ~np.isfinite(pd.to_numeric(plain, errors="coerce").to_numpy(float))
    if bad.any():
        line, text = texts.index[bad][0], texts[bad].iloc[0]
        fault = f"{text[:40]!r} is not a finite number" if text else "the value is missing"
        raise UserError(f"{file}, line {line}, column {name}: {fault}.")
    return np.array(plain.tolist(), dtype=float)  # to_numeric may be off in the last digits


def _read_mat(file: Path, names: Sequence[str]) -> Columns:
    try:
        shapes = {name: shape for name, shape, _ in scipy.io.whosmat(file)}
        places = _places(shapes)
        _check_names(file, names, list(places), "It has")
        wanted = {places[name][0] for name in names}
        # A small file may be compressed.
        if (size := sum(8 * math.prod(shapes[name]) for name in wanted)) > MAX_BYTES:
            raise _too_large(file, size)
        variables = scipy.io.loadmat(file, variable_names=list(wanted))
    except UserError:
        raise
    except Exception as error:  # SciPy has no one exception for a bad file
        raise UserError(
            f"Cannot read {file} ({error}): in MATLAB, save it with the option -v7."
        ) from error
    return {
        name: _vector(file, name, variables[places[name][0]], places[name][1]) for name in names
    }


def _places(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[str, int | None]]:
    """Each column's variable, and its position if that is a matrix."""
    places: dict[str, tuple[str, int | None]] = {}
    for name, shape in shapes.items():
        if math.prod(shape) <= max(shape, default=1):
            places[name] = name, None
        elif len(shape) == 2 and shape[1] <= MAX_MATRIX_COLUMNS:
            for position in range(shape[1]):
                places.setdefault(f"{name}_{position + 1}", (name, position))
    return places


def _vector(file: Path, name: str, variable: object, position: int | None) -> np.ndarray:
    if not isinstance(variable, np.ndarray) or variable.dtype.kind not in "biuf":
        raise UserError(f"{file}: {name} is not an array of real numbers.")
    values = (variable.ravel() if position is None else variable[:, position]).astype(float)
    if not len(values):
        raise UserError(f"{file} has no values under {name}.")
    if len(bad := np.flatnonzero(~np.isfinite(values))):
        raise UserError(f"{file}, row {bad[0] + 1}, column {name}: {values[bad[0]]} is not finite.")
    return values
