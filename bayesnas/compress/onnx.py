"""The exported network as ONNX."""

import io
from importlib.util import find_spec

import torch
from torch import Tensor

from bayesnas.errors import UserError
from bayesnas.graph.compare import TOLERANCE, difference

PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def check_installed() -> None:
    if missing := [name for name in PACKAGES if find_spec(name) is None]:
        raise UserError(f"onnx=true needs more packages: pip install {' '.join(missing)}.")


def to_onnx(exported: bytes, inputs: Tensor) -> bytes:
    """Convert the `model.pt2` that this process has just made, and compare the two on `inputs`."""
    import onnxruntime

    program = torch.export.load(io.BytesIO(exported))
    try:
        converted = torch.onnx.export(
            program, input_names=["inputs"], output_names=["logits"], verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(str(error.__cause__ or error).strip().partition("\n")[0]) from error
    assert converted is not None
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, {"inputs": inputs.contiguous().numpy()})
    gap = difference(torch.from_numpy(actual), program.module()(inputs))
    if not gap <= TOLERANCE:
        raise UserError(f"onnxruntime's outputs differ from PyTorch's by {gap:.2g}.")
    return content
