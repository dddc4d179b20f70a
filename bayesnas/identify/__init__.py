"""System identification: equations, or a dynamical model, from a table."""

from typing import TYPE_CHECKING

from bayesnas.lazy import lazy_exports

if TYPE_CHECKING:
    from bayesnas.identify.dynamics.pipeline import identify_dynamics
    from bayesnas.identify.table import read_table

__all__ = ["identify_dynamics", "read_table"]
__getattr__ = lazy_exports(
    __name__, {"identify_dynamics": ".dynamics.pipeline", "read_table": ".table"}
)
