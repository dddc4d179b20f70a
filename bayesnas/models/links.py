"""The parts of an architecture, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    """One operation on the edge from node `source` to node `target`."""

    operation: str
    source: int
    target: int
    variance: float | None = None


@dataclass(frozen=True)
class Layout:
    """How cells are stacked, and the data that the stack takes."""

    input_shape: tuple[int, ...]
    classes: int
    cells: int = 20
    channels: int = 36
    stem: str = "small"
    last_norm: bool = False  # whether a norm without parameters and a ReLU end a DARTS network


Cells = Mapping[str, tuple[Link, ...]]  # each kind of cell's links, in order of target


def decision_name(cell: str, source: int, target: int) -> str:
    return f"{cell}/{source}-{target}"
