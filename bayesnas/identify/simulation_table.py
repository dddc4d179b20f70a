"""`simulation.csv`: simulations beside the data, each named in the column `output`."""

import re
from pathlib import Path

import pandas as pd

SIMULATION = "simulation.csv"
# A spreadsheet evaluates a cell that starts with one of these, unless an apostrophe comes first.
FORMULA = re.compile(r"^(?=\s*[-=+@'])")


def as_csv(table: pd.DataFrame) -> bytes:
    escaped = table["output"].map(lambda name: FORMULA.sub("'", name))
    return table.assign(output=escaped).to_csv(index=False).encode()


def read_runs(folder: Path) -> list[tuple[str, pd.DataFrame]]:
    """Each output's name and rows."""
    table = pd.read_csv(folder / SIMULATION, converters={"output": lambda x: x.removeprefix("'")})
    return [(str(name), rows) for name, rows in table.groupby("output", sort=False)]
