"""Using a finished run: scores on a data set, or classes for files."""

from typing import TYPE_CHECKING

from bayesnas.lazy import lazy_exports

if TYPE_CHECKING:
    from bayesnas.predict.archive import load_model

__all__ = ["load_model"]
__getattr__ = lazy_exports(__name__, {"load_model": ".archive"})
