"""Settings of `task=dynamics`. This module imports no PyTorch, so that mistakes show fast."""

from dataclasses import dataclass

from bayesnas.errors import UserError
from bayesnas.settings import Checked, setting

USUAL_HIDDEN = {"mlp": [8], "lstm": [4]}


@dataclass
class Dynamics(Checked):
    """The model of a dynamical system, how it is fitted, and what it is tested on."""

    PREFIX = "dynamics."

    model: str = setting("mlp", "the network", choices=tuple(USUAL_HIDDEN))
    hidden: list[int] | None = setting(
        None, "units in each hidden layer; [] is linear; else [8], or [4] for an LSTM"
    )
    activation: str = setting("relu", "an MLP's activation", choices=("relu", "silu", "tanh"))
    lags: int = setting(5, "past samples of each input and output", least=1, most=500)
    horizon: int = setting(200, "the most steps that training simulates in one go", least=1)
    restarts: int = setting(4, "networks that compete on each held-out block", least=1, most=64)
    cycles: int = setting(20, "rounds of fitting, measuring and pruning", least=1, most=1000)
    temperature: float = setting(1.0, "more gives a sparser and smoother model", above=0)
    drift: bool = setting(False, "take the errors for a slow disturbance, not the model's fault")
    saturation: bool = setting(True, "keep outputs within a level at which the data stick")
    records: int = setting(1, "experiments that inputs and outputs list in turn", least=1)
    test: float = setting(0.25, "the share of each record's end to test on", least=0, below=1)
    test_inputs: list[str] = setting([], "a separate test record's columns, in place of test")
    test_outputs: list[str] = setting([], "its outputs, likewise")

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(units < 1 for units in self.widths):
            raise UserError(f"dynamics.hidden={self.widths} has an empty layer: give 1 or more.")
        if self.model == "lstm" and len(self.widths) != 1:
            raise UserError("dynamics.model=lstm has one layer: give its units, as hidden=[4].")

    @property
    def widths(self) -> list[int]:
        return list(USUAL_HIDDEN[self.model] if self.hidden is None else self.hidden)
