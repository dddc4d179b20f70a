"""Making a trained network smaller."""

from typing import TYPE_CHECKING

from bayesnas.compress.settings import Dense, Priors
from bayesnas.lazy import lazy_exports
from bayesnas.settings import Budget

if TYPE_CHECKING:
    from bayesnas.compress.pipeline import compress

__all__ = ["Budget", "Dense", "Priors", "compress"]
__getattr__ = lazy_exports(__name__, {"compress": ".pipeline"})
