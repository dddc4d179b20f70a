"""Settings of `task=equations`. This module imports no PyTorch, so that mistakes show fast."""

from dataclasses import dataclass

from bayesnas.errors import UserError
from bayesnas.settings import Checked, setting

OPERATIONS = ("sin", "exp", "log")


@dataclass
class Equations(Checked):
    """The networks that hold the equations, and how they are fitted."""

    PREFIX = "equations."

    model: str = setting(
        "auto", "auto adds hill where no input is negative", choices=("auto", "mathonet", "hill")
    )
    degree: int = setting(3, "the highest degree of a polynomial term", least=1, most=7)
    operations: list[str] = setting(
        list(OPERATIONS), "some of [sin,exp,log], sin bringing cos; [] finds polynomials"
    )
    units: int = setting(2, "the most operations in one equation", least=1, most=8)
    restarts: int = setting(24, "networks fitted at once for each output", least=1, most=256)
    rounds: int = setting(3, "batches of restarts, unless a fit is exact", least=1, most=100)
    cycles: int = setting(
        20, "times that a restart is fitted, measured and pruned", least=2, most=1000
    )
    tolerance: float = setting(
        1e-4, "a term must explain this share of the output's spread", least=1e-7, below=1
    )
    outliers: bool = setting(True, "leave out, and list, lone rows that are far off the equation")
    space: str | None = setting(None, "for a PDE, the column of positions")
    stencil: int = setting(3, "for a PDE, the points in the stencil: 3, 5 or 7", least=3, most=7)

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown := [name for name in self.operations if name not in OPERATIONS]:
            raise UserError(
                f"equations.operations has no {unknown[0]}: use some of {', '.join(OPERATIONS)}."
            )
        if self.stencil % 2 == 0:
            raise UserError(f"equations.stencil={self.stencil} has no middle: use 3, 5 or 7.")
