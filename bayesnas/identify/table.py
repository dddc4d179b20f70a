"""Named columns of numbers from a CSV or MAT file."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import scipy.io

from bayesnas.data.tables.column_names import check_names
from bayesnas.data.tables.text_table import read_text_table
from bayesnas.errors import UserError
from bayesnas.identify.settings import TableSource

Columns = dict[str, np.ndarray]

MAX_BYTES = 50 * 10**6
MAX_MATRIX_COLUMNS = 100


def read_table(
    path: str | os.PathLike[str],
    names: Sequence[str],
    *,
    encoding: str = TableSource.encoding,
    decimal: str | None = None,
) -> Columns:
    """The columns `names` as finite float64 vectors of one length.

    Other columns may hold anything, and may be longer. Column 2 of a MAT matrix `X` is `X_2`.
    With `decimal`, which is `"point"` or `"comma"`, numbers may have thousands separators.
    """
    return read_columns(TableSource(os.fspath(path), encoding=encoding, decimal=decimal), names)


def read_columns(source: TableSource, names: Sequence[str], *, ragged: bool = False) -> Columns:
    """With `ragged`, the columns may differ in length."""
    file = Path(source.path or "")
    if not file.is_file():
        raise UserError(f"{file} is not a file: set dataset.path= to a CSV or MAT file.")
    if (size := file.stat().st_size) > MAX_BYTES:
        raise _too_large(file, size)
    if file.suffix.lower() != ".mat":
        return read_text_table(file, names, source.encoding, source.decimal, ragged)
    columns = _read_mat(file, names)
    if not ragged and len({len(values) for values in columns.values()}) > 1:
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


def _read_mat(file: Path, names: Sequence[str]) -> Columns:
    try:
        shapes = {name: shape for name, shape, _ in scipy.io.whosmat(file)}
        places = _places(shapes)
        check_names(file, names, list(places), "It has")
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
