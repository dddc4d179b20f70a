"""Architecture search."""

from typing import TYPE_CHECKING

from bayesnas.lazy import lazy_exports
from bayesnas.settings import Budget, Network

if TYPE_CHECKING:
    from bayesnas.models.supernet import DartsSupernet
    from bayesnas.search.pipeline import search

__all__ = ["Budget", "DartsSupernet", "Network", "search"]
__getattr__ = lazy_exports(
    __name__, {"DartsSupernet": "bayesnas.models.supernet", "search": ".pipeline"}
)
