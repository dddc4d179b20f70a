"""The settings of a data set. This module imports no PyTorch, so that mistakes show fast."""

import os
from dataclasses import dataclass

from bayesnas.errors import UserError
from bayesnas.settings import Checked, setting


@dataclass
class Data(Checked):
    """Which data set, and how much of it."""

    PREFIX = "dataset."

    name: str | None = setting(None, "set by dataset=NAME")
    path: str | None = setting(None, "your file or folder")
    layout: str | None = setting(
        None, "the arrays' axes", choices=("NCHW", "NHWC", "NHW", "NCL", "NLC", "NL")
    )
    test: float | None = setting(
        None, "the share held out where there is no test split; else 0.1", least=0, below=1
    )
    validation: float = setting(0.05, "the share of training data held out", least=0, below=1)
    limit: int | None = setting(None, "use at most this many training samples", least=2)
    size: int | None = setting(None, "shrink images to this many pixels a side", least=4)
    augment: bool = setting(True, "shift and flip, where that suits the data")
    flip: bool | None = setting(None, "mirror half the images; else only CIFAR's and ImageNet's")
    memory: float = setting(2.0, "GB of your data to keep in memory; more is streamed", least=0)
    download: bool = setting(True, "fetch a missing data set")
    revision: int = setting(
        2, "the rules for reading, splitting and scaling; a run keeps its own", least=1, most=2
    )
    inputs: list[str] = setting([], "a table's columns of inputs, as [a,b]; else all the others")
    targets: list[str] = setting([], "its columns of targets; else one such as label or target")
    encoding: str = setting("utf-8", "a text file's encoding, such as cp1252 or utf-16")
    decimal: str | None = setting(
        None,
        "the decimal mark, where numbers have thousands separators",
        choices=("point", "comma"),
    )
    length: int | None = setting(
        None, "tokens that a text is cut to; else 512, or 128 for windows of plain text", least=2
    )
    ignore: int | None = setting(None, "the label of pixels that do not count, beside 255", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        # Later commands find the data by this path, from any working directory.
        self.path = self.path and os.path.abspath(os.path.expanduser(self.path))
        names = [*self.inputs, *self.targets]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"The column {twice[0]} is named twice in dataset.inputs and targets.")
