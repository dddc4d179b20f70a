"""The settings of `identify`. This module imports no PyTorch, so that mistakes show fast."""

import os
from dataclasses import dataclass, field

from bayesnas.errors import UserError
from bayesnas.identify.dynamics.settings import Dynamics
from bayesnas.identify.equations.settings import Equations
from bayesnas.runs.settings import Command
from bayesnas.settings import Checked, setting, with_default


@dataclass
class TableSource(Checked):
    """A table of the user's, or a system that the package simulates."""

    PREFIX = "dataset."

    path: str | None = setting(None, "your CSV or MAT file")
    name: str | None = setting(None, "in place of a file, an example system such as lorenz")
    validation: float = setting(
        0.2, "the share of rows held out to choose among restarts", above=0, below=1
    )
    encoding: str = setting("utf-8", "a text file's encoding, such as cp1252 or utf-16")
    decimal: str | None = setting(
        None,
        "the decimal mark, where numbers have thousands separators",
        choices=("point", "comma"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path and self.name:
            raise UserError("dataset.path reads a file and dataset.name simulates one: drop one.")
        self.path = os.path.abspath(os.path.expanduser(self.path)) if self.path else None


@dataclass
class IdentifyCommand(Checked):
    """Find the equations, or a dynamical model, behind the columns of a table."""

    task: str = setting("equations", "what to find", choices=("equations", "dynamics"))
    dataset: TableSource = field(default_factory=TableSource)
    inputs: list[str] = setting([], "the columns that the outputs depend on, as [x,y]")
    outputs: list[str] = setting([], "the columns to model, as [dx,dy]")
    seed: int = setting(0, "the seed of the restarts and of examples", least=0, below=2**32)
    out: str | None = with_default(Command, "out", None)
    time: str | None = setting(None, "the column of times, to find the rates of the inputs")
    equations: Equations = field(default_factory=Equations)
    dynamics: Dynamics = field(default_factory=Dynamics)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.time is not None and self.task != "equations":
            raise UserError("time= is for task=equations: task=dynamics takes equal steps.")
        names = [*self.inputs, *self.outputs]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"The column {twice[0]} is named twice in inputs and outputs.")
