"""A found architecture as plain data, and its file."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bayesnas.errors import UserError
from bayesnas.models.operations import OPERATIONS
from bayesnas.settings import MAX_CELLS, MAX_CHANNELS, MAX_NODES

FORMAT = 1
INPUTS = 2  # nodes 0 and 1 are the outputs of the two cells before
STEMS = ("small", "imagenet")
MAX_FILE_BYTES = 1 << 20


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

    @property
    def reductions(self) -> tuple[int, int]:
        return self.cells // 3, 2 * self.cells // 3


@dataclass(frozen=True)
class Architecture:
    """The two kinds of cell, each with its links in order of target, and their network."""

    normal: tuple[Link, ...]
    reduction: tuple[Link, ...]
    network: Layout
    dataset: str | None = None

    def __post_init__(self) -> None:
        for kind, links in self.cells.items():
            _check_cell(kind, links)
            object.__setattr__(self, kind, tuple(sorted(links, key=lambda link: link.target)))

    @property
    def cells(self) -> dict[str, tuple[Link, ...]]:
        return {"normal": self.normal, "reduction": self.reduction}

    def notation(self) -> dict[str, list[list[tuple[str, int]]]]:
        """For each kind of cell and inner node, the (operation, source) pairs that enter it."""
        return {
            kind: [
                [(link.operation, link.source) for link in links if link.target == node]
                for node in range(INPUTS, links[-1].target + 1)
            ]
            for kind, links in self.cells.items()
        }

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "space": "darts", **asdict(self)}, indent=2) + "\n"

    @staticmethod
    def load(path: str | Path) -> "Architecture":
        """Read an `architecture.json`, or the one in a run folder."""
        file = Path(path, "architecture.json") if Path(path).is_dir() else Path(path)
        try:
            if file.stat().st_size > MAX_FILE_BYTES:
                raise UserError(f"it is over the limit of {MAX_FILE_BYTES} bytes")
            return _parse(json.loads(file.read_bytes()))
        except OSError as error:
            raise UserError(
                f"Cannot read {file}: {error.strerror}. Give the architecture.json of a search."
            ) from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} is not a valid architecture file: {error}.") from error


def _check_cell(kind: str, links: Sequence[Link]) -> None:
    for index, link in enumerate(links):
        if link.operation not in OPERATIONS:
            known = ", ".join(OPERATIONS)
            raise UserError(f"{kind}[{index}].operation is {link.operation!r}, not one of {known}")
        if not 0 <= link.source < link.target:
            raise UserError(f"{kind}[{index}].source must be a node before its target")
        if link.target < INPUTS:
            raise UserError(f"{kind}[{index}].target must be an inner node, {INPUTS} or above")
    targets = {link.target for link in links}
    if unfed := set(range(INPUTS, max(targets, default=INPUTS) + 1)) - targets:
        raise UserError(f"{kind} has no link into node {min(unfed)}")


def _parse(data: Any) -> Architecture:
    if (version := _field(data, "", "format", int)) != FORMAT:
        raise UserError(f"format is {version}, but this release reads {FORMAT}; upgrade BayesNAS")
    if (space := _field(data, "", "space", str)) != "darts":
        raise UserError(f"space is {space!r}, not 'darts'")
    normal, reduction = (
        tuple(_link(link, f"{kind}[{i}].") for i, link in enumerate(_field(data, "", kind, list)))
        for kind in ("normal", "reduction")
    )
    dataset = _field(data, "", "dataset", str) if data.get("dataset") is not None else None
    return Architecture(normal, reduction, _layout(_field(data, "", "network", dict)), dataset)


def _link(data: Any, where: str) -> Link:
    operation = _field(data, where, "operation", str)
    source, target = (_count(data, where, key, 0, MAX_NODES + 1) for key in ("source", "target"))
    variance = data.get("variance")
    if variance is not None and not (isinstance(variance, int | float) and math.isfinite(variance)):
        raise UserError(f"{where}variance must be a number")
    return Link(operation, source, target, variance)


def _layout(data: Any) -> Layout:
    shape = _field(data, "network.", "input_shape", list)
    if len(shape) != 3 or not all(type(size) is int and size > 0 for size in shape):
        raise UserError("network.input_shape must be [channels, height, width]")
    if (stem := _field(data, "network.", "stem", str)) not in STEMS:
        raise UserError(f"network.stem is {stem!r}, not one of {', '.join(STEMS)}")
    return Layout(
        tuple(shape),
        _count(data, "network.", "classes", 1, 1_000_000),
        _count(data, "network.", "cells", 3, MAX_CELLS),
        _count(data, "network.", "channels", 4, MAX_CHANNELS),
        stem,
    )


def _field(data: Any, where: str, key: str, kind: type) -> Any:
    if not isinstance(data, dict) or key not in data:
        raise UserError(f"{where}{key} is missing")
    if type(data[key]) is not kind:
        raise UserError(f"{where}{key} must be of type {kind.__name__}")
    return data[key]


def _count(data: Any, where: str, key: str, least: int, most: int) -> int:
    if not least <= (value := _field(data, where, key, int)) <= most:
        raise UserError(f"{where}{key} is {value}, outside {least} to {most}")
    return value
