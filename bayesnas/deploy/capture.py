"""Capture a model with `torch.export`, and save what that gives as a `.pt2`."""

import io
import json
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from bayesnas.deploy.axes import TRACED_SAMPLES, Axis, batch_axes
from bayesnas.deploy.formats import ABOUT, ABOUT_FORMAT
from bayesnas.deploy.quiet import quiet
from bayesnas.errors import UserError, first_line
from bayesnas.graph.precision import readable_switches
from bayesnas.modules import evaluating
from bayesnas.task.batch import Batch, describe, map_tensors

Shape = tuple[int | str, ...]
"""An axis that may have any length has a name in place of one."""
SIZE_NAMES = {1: ["sequence"], 2: ["height", "width"], 3: ["depth", "height", "width"]}


def capture(model: nn.Module, example: Tensor | Batch) -> ExportedProgram:
    """`model` in eval mode, for any batch size. The program shares the model's tensors."""
    batch = Batch.of(example).repeated(TRACED_SAMPLES)
    return capture_along(model, batch, batch_axes(batch))


def capture_along(
    model: nn.Module, example: Batch, batch: Collection[Axis], sizes: Collection[Axis] = ()
) -> ExportedProgram:
    """The `batch` axes must come out dynamic; the `sizes` do if the model lets them."""
    example, shapes = example.cloned(), ShapesCollection()
    hints = dict.fromkeys(sizes, Dim.AUTO) | dict.fromkeys(batch, Dim.DYNAMIC)
    for number, tensor in enumerate(example.inputs()):
        shapes[tensor] = {axis: hint for (index, axis), hint in hints.items() if index == number}
    try:
        with evaluating(model), quiet(), readable_switches():
            return torch.export.export(model, example.args, example.kwargs, dynamic_shapes=shapes)
    except Exception as error:
        raise UserError(
            f"torch.export cannot capture {type(model).__name__} on inputs of shape "
            f"{describe(example.inputs())}: {first_line(error)}"
        ) from error


def input_shapes(program: ExportedProgram, batch: Collection[Axis]) -> list[Shape]:
    """Axes that the program holds equal have one name."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    given = (values.get(str(name)) for name in program.graph_signature.user_inputs)
    names: dict[str, str] = {}
    shapes = []
    for index, tensor in enumerate(x for x in given if isinstance(x, Tensor)):
        shape: list[Any] = [int(n) if str(n).isdigit() else str(n) for n in tensor.shape]
        free = [i for i, n in enumerate(shape) if isinstance(n, str) and (index, i) not in batch]
        usual = SIZE_NAMES.get(len(free)) or [f"axis_{axis}" for axis in free]
        for axis, name in zip(free, usual, strict=True):
            unused = f"{name}_{index}" if name in names.values() else name
            shape[axis] = names.setdefault(shape[axis], unused)
        shapes.append(tuple("batch" if (index, i) in batch else n for i, n in enumerate(shape)))
    return shapes


def pt2_bytes(program: ExportedProgram, about: Mapping[str, Any]) -> bytes:
    # Neither this machine's paths nor the user's samples belong in the file.
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    program.example_inputs = map_tensors(torch.zeros_like, program.example_inputs)
    file, text = io.BytesIO(), json.dumps({"format": ABOUT_FORMAT, **about})
    try:
        with quiet():
            torch.export.save(program, file, extra_files={ABOUT: text})
    except Exception as error:
        raise UserError(f"torch.export cannot save the model: {first_line(error)}") from error
    return file.getvalue()


def load_pt2(content: bytes) -> nn.Module:
    """Only for what this process has just made: loading can run code."""
    with quiet():
        return torch.export.load(io.BytesIO(content)).module()
