"""A found architecture as plain data, and its file."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bayesnas.errors import UserError
from bayesnas.models.blocks.design import SPACE, BlockArchitecture
from bayesnas.models.blocks.parsing import parse_blocks
from bayesnas.models.fields import counted, optional, typed
from bayesnas.models.genotype import from_genotype, to_genotype
from bayesnas.models.links import Cells, Layout, Link, decision_name
from bayesnas.models.spaces import SPACES
from bayesnas.settings import MAX_CELLS, MAX_CHANNELS, MAX_NODES

FORMAT = 1
STEMS = ("small", "imagenet")
MAX_FILE_BYTES = 1 << 20
GENOTYPE = "Genotype("
CIFAR10 = Layout((3, 32, 32), 10)  # what a Genotype is stacked for, until data say otherwise


@dataclass(frozen=True)
class Architecture:
    """The links of each kind of cell in a space, and their network."""

    cells: Cells
    network: Layout
    space: str = "darts"
    dataset: str | None = None

    def __post_init__(self) -> None:
        SPACES[self.space].check(self.cells, self.network)
        ordered = {
            kind: tuple(sorted(links, key=lambda link: (link.target, link.source)))
            for kind, links in self.cells.items()
        }
        object.__setattr__(self, "cells", ordered)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.network.input_shape

    def notation(self) -> Any:
        """The cells in their space's usual notation."""
        return SPACES[self.space].notation(self.cells)

    def recipe(self) -> dict[str, Any]:
        return SPACES[self.space].recipe

    def keeping(self, variances: dict[tuple[str, str], float]) -> "Architecture":
        """With only the links whose decision and operation have one of `variances`."""

        def kept(kind: str, link: Link) -> Link | None:
            variance = variances.get(
                (decision_name(kind, link.source, link.target), link.operation)
            )
            return None if variance is None else replace(link, variance=variance)

        cells = {
            kind: tuple(filter(None, (kept(kind, link) for link in links)))
            for kind, links in self.cells.items()
        }
        return replace(self, cells=cells)

    def to_json(self) -> str:
        fields = asdict(self)
        if not self.network.last_norm:  # stored runs are known by the text without it
            del fields["network"]["last_norm"]
        return json.dumps({"format": FORMAT, "space": self.space, **fields}, indent=2) + "\n"

    def to_genotype(self) -> str:
        if self.space != "darts":
            raise UserError(f"A Genotype is of the DARTS space, not of {self.space}.")
        return to_genotype(self.cells)

    @staticmethod
    def from_genotype(text: str, network: Layout = CIFAR10) -> "Architecture":
        cells = from_genotype(text)
        if max(map(len, cells.values())) > 2 * MAX_NODES:
            raise UserError(f"a cell is over the limit of {MAX_NODES} inner nodes")
        return Architecture(cells, network)

    @staticmethod
    def load(path: str | Path) -> "Architecture | BlockArchitecture":
        """Read an `architecture.json`, the one in a run folder, or a file with a Genotype."""
        file = Path(path)
        try:
            file = file / "architecture.json" if file.is_dir() else file
            if file.stat().st_size > MAX_FILE_BYTES:
                raise UserError(f"it is over the limit of {MAX_FILE_BYTES} bytes")
            content = file.read_bytes()
            text = content.decode(json.detect_encoding(content))
            if GENOTYPE in text and not text.lstrip().startswith("{"):
                return Architecture.from_genotype(text)
            return _parse(json.loads(text))
        except OSError as error:
            raise UserError(
                f"Cannot read {file}: {error.strerror}. Give the architecture.json of a search."
            ) from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} is not a valid architecture file: {error}.") from error


def _parse(data: Any) -> Architecture | BlockArchitecture:
    if (version := typed(data, "", "format", int)) != FORMAT:
        raise UserError(f"format is {version}, but this release reads {FORMAT}; upgrade BayesNAS")
    if (space := typed(data, "", "space", str)) == SPACE:
        return parse_blocks(data)
    if space not in SPACES:
        raise UserError(f"space is {space!r}, not one of {', '.join([*SPACES, SPACE])}")
    kinds, last_node = typed(data, "", "cells", dict), max(MAX_NODES + 1, SPACES[space].nodes)
    cells = {
        kind: tuple(
            _link(link, f"cells.{kind}[{index}].", last_node)
            for index, link in enumerate(typed(kinds, "cells.", kind, list))
        )
        for kind in kinds
    }
    dataset = optional(data, "", "dataset", str)
    return Architecture(cells, _layout(typed(data, "", "network", dict)), space, dataset)


def _link(data: Any, where: str, most: int) -> Link:
    operation = typed(data, where, "operation", str)
    source, target = (counted(data, where, key, 0, most) for key in ("source", "target"))
    variance = data.get("variance")
    if variance is not None and not (isinstance(variance, int | float) and math.isfinite(variance)):
        raise UserError(f"{where}variance must be a number")
    return Link(operation, source, target, variance)


def _layout(data: Any) -> Layout:
    shape = typed(data, "network.", "input_shape", list)
    if len(shape) != 3 or not all(type(size) is int and size > 0 for size in shape):
        raise UserError("network.input_shape must be [channels, height, width]")
    if (stem := typed(data, "network.", "stem", str)) not in STEMS:
        raise UserError(f"network.stem is {stem!r}, not one of {', '.join(STEMS)}")
    return Layout(
        tuple(shape),
        counted(data, "network.", "classes", 1, 1_000_000),
        counted(data, "network.", "cells", 3, MAX_CELLS),
        counted(data, "network.", "channels", 4, MAX_CHANNELS),
        stem,
        bool(optional(data, "network.", "last_norm", bool)),
    )
