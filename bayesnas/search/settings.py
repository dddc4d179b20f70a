"""The settings of a search."""

from dataclasses import dataclass, field

from bayesnas.data.settings import Data
from bayesnas.errors import UserError
from bayesnas.runs.settings import Command
from bayesnas.settings import (
    MAX_CELLS,
    MAX_CHANNELS,
    MAX_NODES,
    Checked,
    Network,
    Pruning,
    setting,
    with_default,
)

OWN_FINETUNE = 0.5
USUAL_EPOCHS, OWN_LEAST_STEPS = 2, 600


@dataclass
class SearchSettings(Pruning):
    """In a built-in space, budgets bound the `network` that will be trained, not the supernet."""

    epochs: int | None = setting(  # type: ignore[assignment]
        None, "passes over the data; else 2, or more for your own model on little data", least=1
    )
    lr: float = with_default(Pruning, "lr", 0.1)
    network: Network = field(default_factory=Network)
    weightless: int | None = setting(
        None, "the most operations without weights in a cell; else one for 5 edges", least=0
    )
    fan_in: int | None = setting(
        None, "the most operations into a node; else an even part of the budget", least=1
    )
    finetune: float | None = setting(
        None,
        "the share of training after the last cycle; else 0, or 0.5 for your own model",
        least=0,
        below=1,
    )
    cuda_graphs: bool = setting(
        False, "on a GPU, replay each step as one graph; not yet run on one"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget.drop is not None:
            raise UserError("budget.drop is for compress: give a search macs, params or latency.")


@dataclass
class SpaceSettings(Checked):
    """The supernet."""

    PREFIX = "space."

    name: str = setting("darts", "set by space=NAME")
    cells: int | None = setting(
        None, "cells in the supernet; else 8, 54 or 6", least=3, most=MAX_CELLS
    )
    channels: int = setting(16, "its first cell's channels", least=4, most=MAX_CHANNELS)
    nodes: int | None = setting(
        None, "a cell's nodes after its inputs; else 4 or 3", least=1, most=MAX_NODES
    )
    operations: list[str] | None = setting(None, "the candidates on each edge; else the usual ones")


@dataclass
class SearchCommand(SearchSettings, Command):
    """Find the cells of a network for a data set. The usual budget is 3.4 M parameters."""

    dataset: Data = field(default_factory=lambda: Data(validation=0.02, size=32))
    space: SpaceSettings = field(default_factory=SpaceSettings)
