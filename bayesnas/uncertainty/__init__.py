"""Predictions with uncertainty, from the Laplace posterior of any trained network."""

from typing import TYPE_CHECKING

from bayesnas.lazy import lazy_exports

if TYPE_CHECKING:
    from bayesnas.uncertainty.fit import laplace
    from bayesnas.uncertainty.posterior import Posterior
    from bayesnas.uncertainty.predictions import Classes, Values

__all__ = ["Classes", "Posterior", "Values", "laplace"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Classes": ".predictions",
        "Posterior": ".posterior",
        "Values": ".predictions",
        "laplace": ".fit",
    },
)
