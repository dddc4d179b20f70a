"""The settings of a search."""

from dataclasses import dataclass, field

from bayesnas.settings import (
    MAX_CELLS,
    MAX_CHANNELS,
    MAX_NODES,
    Checked,
    Command,
    Data,
    Network,
    Pruning,
    setting,
    with_default,
)

DEFAULT_PARAMS = 3.4e6


@dataclass
class SearchSettings(Pruning):
    """Budgets bound the `network` that will be trained, not the supernet."""

    epochs: int = with_default(Pruning, "epochs", 2)
    lr: float = with_default(Pruning, "lr", 0.1)
    network: Network = field(default_factory=lambda: Network(cells=20, channels=36))
    weightless: int = setting(3, "operations without weights in a cell, under a budget", least=0)


@dataclass
class Space(Checked):
    """The supernet."""

    PREFIX = "space."

    name: str = setting("darts", "set by space=NAME", choices=("darts",))
    cells: int = setting(8, "cells in the supernet", least=3, most=MAX_CELLS)
    channels: int = setting(16, "its first cell's channels", least=4, most=MAX_CHANNELS)
    nodes: int = setting(4, "inner nodes in a cell", least=1, most=MAX_NODES)
    operations: list[str] | None = setting(None, "the candidates on each edge; else all seven")


@dataclass
class SearchCommand(SearchSettings, Command):
    """Find a normal and a reduction cell for a data set. The default budget is 3.4 M parameters."""

    dataset: Data = field(default_factory=lambda: Data(validation=0.0, size=32))
    space: Space = field(default_factory=Space)
