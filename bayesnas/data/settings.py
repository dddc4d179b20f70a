"""The settings of a data set. This module imports no PyTorch, so that mistakes show fast."""

import os
from dataclasses import dataclass

from bayesnas.settings import Checked, setting


@dataclass
class Data(Checked):
    """Which data set, and how much of it."""

    PREFIX = "dataset."

    name: str | None = setting(None, "set by dataset=NAME")
    path: str | None = setting(None, "your class folders or .npz file")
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

    def __post_init__(self) -> None:
        super().__post_init__()
        # Later commands find the data by this path, from any working directory.
        self.path = self.path and os.path.abspath(os.path.expanduser(self.path))
