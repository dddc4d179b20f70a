"""Architecture search."""

from typing import TYPE_CHECKING

from bayesnas.lazy import lazy_exports
from bayesnas.settings import Budget, Network

if TYPE_CHECKING:
    from bayesnas.models.cells import space
    from bayesnas.models.choice import Choice
    from bayesnas.search.function import search

__all__ = ["Budget", "Choice", "Network", "search", "space"]
__getattr__ = lazy_exports(
    __name__,
    {"Choice": "bayesnas.models.choice", "search": ".function", "space": "bayesnas.models.cells"},
)
