"""Small, accurate neural networks by sparse Bayesian learning."""

from typing import TYPE_CHECKING

from bayesnas.lazy import lazy_exports

if TYPE_CHECKING:
    from bayesnas.deploy import export
    from bayesnas.saving import load, save

__all__ = ["export", "load", "save"]
__getattr__ = lazy_exports(__name__, {"export": ".deploy", "load": ".saving", "save": ".saving"})
