"""System identification: equations, or a dynamical model, from a table."""

from typing import TYPE_CHECKING

from bayesnas.lazy import lazy_exports

if TYPE_CHECKING:
    from bayesnas.identify.dynamics.pipeline import identify_dynamics
    from bayesnas.identify.equations.examples import simulate
    from bayesnas.identify.equations.pipeline import identify_equations
    from bayesnas.identify.table import read_table

__all__ = ["identify_dynamics", "identify_equations", "read_table", "simulate"]
__getattr__ = lazy_exports(
    __name__,
    {
        "identify_dynamics": ".dynamics.pipeline",
        "identify_equations": ".equations.pipeline",
        "read_table": ".table",
        "simulate": ".equations.examples",
    },
)
