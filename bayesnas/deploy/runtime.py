"""An ONNX file behind the interface of a module."""

import json
import os
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.deploy.formats import ABOUT, check_installed
from bayesnas.errors import UserError, first_line
from bayesnas.task.batch import tensors_in


class OnnxModule(nn.Module):
    """Runs a file in onnxruntime on the CPU, with as many threads as PyTorch has.

    It is called as the exported model was, and returns tensors on its inputs' device. Keywords
    that the file has no input for, such as `labels`, are ignored.
    """

    def __init__(self, file: bytes | str | os.PathLike[str]) -> None:
        super().__init__()
        self.session = open_session(file)
        self.about = json.loads(self.session.get_modelmeta().custom_metadata_map.get(ABOUT, "{}"))
        self._inputs = [value.name for value in self.session.get_inputs()]
        self._outputs = [value.name for value in self.session.get_outputs()]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._inputs, tensors_in(args), strict=False))
        for keyword, value in kwargs.items():
            parts = [name for name in self._inputs if name.startswith(f"{keyword}_")]
            names = [keyword] if isinstance(value, Tensor) else parts
            given |= dict(zip(names, tensors_in(value), strict=False))
        if missing := [name for name in self._inputs if name not in given]:
            raise UserError(f"The ONNX file also needs {', '.join(missing)}.")
        feed = {name: given[name].numpy(force=True) for name in self._inputs}
        try:
            arrays = self.session.run(None, feed)
        except Exception as error:  # onnxruntime's have no class in common
            raise UserError(f"onnxruntime cannot run the file: {first_line(error)}") from error
        device = given[self._inputs[0]].device
        outputs = [torch.from_numpy(array).to(device) for array in arrays]
        if (returns := self.about.get("returns")) is None:
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        return _filled(returns, dict(zip(self._outputs, outputs, strict=True)))


def open_session(file: bytes | str | os.PathLike[str]) -> Any:
    check_installed()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised too
    # Idle threads would take the cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise UserError(f"onnxruntime cannot load the file: {first_line(error)}") from error


def _filled(form: Any, outputs: dict[str, Tensor]) -> Any:
    """`form` is what the model returned, with each tensor's name in its place."""
    if isinstance(form, str):
        return outputs[form]
    if isinstance(form, dict):
        return {key: _filled(item, outputs) for key, item in form.items()}
    return tuple(_filled(item, outputs) for item in form)
