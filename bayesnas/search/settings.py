"""The settings of a search."""

from dataclasses import dataclass, field

from bayesnas.data.settings import Data
from bayesnas.deploy.formats import QUANTIZATIONS, check_onnx_settings
from bayesnas.errors import UserError
from bayesnas.runs.settings import Command
from bayesnas.settings import (
    MAX_CELLS,
    MAX_CHANNELS,
    MAX_NODES,
    Checked,
    Cutout,
    Network,
    Pruning,
    setting,
    with_default,
)
from bayesnas.uncertainty.settings import Calibrated

OWN_FINETUNE = 0.5
USUAL_EPOCHS, OWN_LEAST_STEPS = 2, 600


@dataclass
class SearchSettings(Pruning):
    """In a built-in space, budgets bound the `network` that will be trained, not the supernet."""

    epochs: int | None = setting(  # type: ignore[assignment]
        None, "passes over the data; else 2, or more for blocks and on little data", least=1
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
    smoothing: float = setting(0.0, "label smoothing, in space=blocks", least=0, below=1)
    baseline: bool = setting(
        False, "train a plain network of the same size too, and keep the better; on for blocks"
    )
    widths: bool = setting(False, "in a model of your own, cut its widths to the budget too")
    onnx: bool = setting(False, "in space=blocks, aim at onnxruntime's speed and write model.onnx")
    quantize: str | None = setting(None, "with onnx, its precision", choices=QUANTIZATIONS)
    cuda_graphs: bool = setting(
        False, "on a GPU, replay each step as one graph; not yet run on one"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget.drop is not None:
            raise UserError("budget.drop is for compress: give a search macs, params or latency.")
        check_onnx_settings(self.onnx, self.quantize)

    def check_for_blocks(self) -> None:
        given = {"lambda": self.lambda_, "network": self.network.given(), "keep": self.keep}
        given |= {name: getattr(self, name) for name in ("weightless", "fan_in", "cuda_graphs")}
        if names := [name for name, value in given.items() if value]:
            raise UserError(f"{names[0]} is for cells and choices, not for space=blocks: drop it.")

    def check_for_choices(self) -> None:
        if names := [name for name in ("smoothing", "onnx") if getattr(self, name)]:
            raise UserError(f"{names[0]} is for space=blocks: drop it, or search that space.")
        if self.widths and not self.budget.given():
            raise UserError("widths are cut until a budget is met: give one.")

    def check_for_cells(self) -> None:
        if names := [name for name in ("widths", "baseline") if getattr(self, name)]:
            raise UserError(
                f"{names[0]} needs a search that ends with the trained network: use space=blocks, "
                "or train the cells and compress them."
            )


@dataclass
class SpaceSettings(Checked):
    """The supernet."""

    PREFIX = "space."

    name: str = setting("darts", "set by space=NAME")
    cells: int | None = setting(
        None,
        "cells in the supernet, else 8, 54 or 6; or its blocks at each resolution",
        least=1,
        most=MAX_CELLS,
    )
    channels: int = setting(16, "its first cell's channels", least=4, most=MAX_CHANNELS)
    nodes: int | None = setting(
        None, "a cell's nodes after its inputs; else 4 or 3", least=1, most=MAX_NODES
    )
    operations: list[str] | None = setting(None, "the candidates on each edge; else the usual ones")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name != "blocks" and self.cells is not None and self.cells < 3:
            raise UserError(f"space.cells={self.cells} is out of range: give a number at least 3.")


@dataclass
class SearchCommand(Calibrated, Cutout, SearchSettings, Command):
    """Find the cells of a network for a data set. The usual budget is 3.4 M parameters.

    With space=blocks, find a small network for images, signals or a table, and train it too.
    """

    ONLY_CLASSES = False  # that depends on the space

    dataset: Data = field(default_factory=lambda: Data(validation=0.02, size=32))
    space: SpaceSettings = field(default_factory=SpaceSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.space.name != "blocks":
            self.check_classifies_images()
