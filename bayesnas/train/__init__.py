"""Training a found architecture."""

from typing import TYPE_CHECKING

from bayesnas.lazy import lazy_exports

if TYPE_CHECKING:
    from bayesnas.models.architecture import Architecture
    from bayesnas.train.pipeline import train
    from bayesnas.train.timm_model import register

__all__ = ["Architecture", "register", "train"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Architecture": "bayesnas.models.architecture",
        "register": ".timm_model",
        "train": ".pipeline",
    },
)
