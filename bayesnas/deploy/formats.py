"""The kinds of file, and what they need. This module imports no PyTorch, so mistakes show fast."""

from importlib.util import find_spec

from bayesnas.errors import UserError

FORMATS = ("onnx", "pt2")
QUANTIZATIONS = ("int8",)
PACKAGES = ("onnx", "onnxscript", "onnxruntime")
ABOUT = "about.json"  # an extra file in a .pt2, and an entry in the metadata of an ONNX file
ABOUT_FORMAT = 1


def check_installed() -> None:
    if missing := [name for name in PACKAGES if find_spec(name) is None]:
        raise UserError(f"ONNX needs more packages: pip install {' '.join(missing)}")


def check_format(format: str, quantize: str | None) -> None:
    if format not in FORMATS:
        raise UserError(f"The file's name must end in .onnx or .pt2, not in '.{format}'.")
    if quantize not in (None, *QUANTIZATIONS):
        raise UserError(f"quantize={quantize} is unknown: use {', '.join(QUANTIZATIONS)}.")
    if quantize and format != "onnx":
        raise UserError(f"quantize={quantize} is for ONNX: end the file's name in .onnx.")
    if format == "onnx":
        check_installed()


def check_onnx_settings(onnx: bool, quantize: str | None) -> None:
    if quantize and not onnx:
        raise UserError(f"quantize={quantize} is for ONNX: set onnx=true too.")
    if onnx:
        check_installed()
