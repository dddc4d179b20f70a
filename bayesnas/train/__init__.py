"""Training a found architecture."""

from typing import TYPE_CHECKING

from bayesnas.lazy import lazy_exports

if TYPE_CHECKING:
    from bayesnas.models.architecture import Architecture
    from bayesnas.train.pipeline import build, train
    from bayesnas.train.timm_model import register

__all__ = ["Architecture", "build", "register", "train"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Architecture": "bayesnas.models.architecture",
        "build": ".pipeline",
        "register": ".timm_model",
        "train": ".pipeline",
    },
)
