"""Small, accurate neural networks by sparse Bayesian learning."""

from typing import TYPE_CHECKING

from bayesnas.lazy import lazy_exports

if TYPE_CHECKING:
    from bayesnas.saving import load, save

__all__ = ["load", "save"]
__getattr__ = lazy_exports(__name__, {"load": ".saving", "save": ".saving"})
