"""A model as a file that runs without its class: `.pt2` or ONNX, in floating point or int8."""

from typing import TYPE_CHECKING

from bayesnas.deploy.formats import check_installed
from bayesnas.lazy import lazy_exports

if TYPE_CHECKING:
    from bayesnas.deploy.exporter import export, export_bytes
    from bayesnas.deploy.result import ExportResult
    from bayesnas.deploy.runtime import OnnxModule

__all__ = ["ExportResult", "OnnxModule", "check_installed", "export", "export_bytes"]
__getattr__ = lazy_exports(
    __name__,
    {
        "ExportResult": ".result",
        "OnnxModule": ".runtime",
        "export": ".exporter",
        "export_bytes": ".exporter",
    },
)
