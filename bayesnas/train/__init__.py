"""Training a found architecture."""

from typing import TYPE_CHECKING

from bayesnas.lazy import lazy_exports

if TYPE_CHECKING:
    from bayesnas.models.architecture import Architecture
    from bayesnas.train.pipeline import train

__all__ = ["Architecture", "train"]
__getattr__ = lazy_exports(
    __name__, {"Architecture": "bayesnas.models.architecture", "train": ".pipeline"}
)
