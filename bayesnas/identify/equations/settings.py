"""Settings of `task=equations`. This module imports no PyTorch, so that mistakes show fast."""

from dataclasses import dataclass

from bayesnas.settings import Checked


@dataclass
class Equations(Checked):
    """The network that holds the equations, and how it is fitted."""

    PREFIX = "equations."
