"""Settings of `task=dynamics`. This module imports no PyTorch, so that mistakes show fast."""

from dataclasses import dataclass

from bayesnas.settings import Checked, setting


@dataclass
class Dynamics(Checked):
    """The model of a dynamical system, and how it is fitted."""

    PREFIX = "dynamics."

    model: str = setting("mlp", "the network", choices=("mlp", "lstm"))
    hidden: list[int] = setting([10], "units in each hidden layer; [] is a linear model")
    lags: int = setting(5, "past samples of each input and output", least=1, most=200)
