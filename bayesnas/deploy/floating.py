"""A file in floating point, with as many dynamic axes as the model and a trial run allow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from bayesnas.deploy.axes import TRACED_SAMPLES, Axis, batch_axes, other_sizes, size_axes, takes
from bayesnas.deploy.capture import Shape, capture_along, input_shapes, load_pt2, pt2_bytes
from bayesnas.deploy.comparison import gap
from bayesnas.deploy.portable import input_names, output_names
from bayesnas.deploy.runtime import OnnxModule
from bayesnas.errors import UserError, first_line
from bayesnas.graph.compare import TOLERANCE
from bayesnas.task.batch import Batch, describe, map_tensors


@dataclass
class Built:
    """A file, and the `module` that runs it."""

    content: bytes
    module: nn.Module
    inputs: dict[str, Shape]
    outputs: list[str]
    notes: list[str] = field(default_factory=list)

    def fits(self, call: Batch) -> bool:
        tensors = call.inputs()
        return len(tensors) == len(self.inputs) and all(
            tensor.dim() == len(shape)
            and all(isinstance(n, str) or n == m for n, m in zip(shape, tensor.shape, strict=True))
            for tensor, shape in zip(tensors, self.inputs.values(), strict=True)
        )


def build(
    model: nn.Module,
    first: Batch,
    format: str,
    about: Mapping[str, Any],
    *,
    any_size: bool = True,
    lone_output: str = "logits",
) -> Built:
    """`model` is `portable`, and `first` a call of it."""

    def attempt(example: Batch, batch: list[Axis], sizes: list[Axis]) -> Built:
        built = _converted(model, example, batch, sizes, format, about, lone_output)
        for call in [example, first.repeated(1), first.repeated(3)] if batch else [example]:
            if call is example or takes(model, call):
                _check(built, model, call)
        shapes = list(built.inputs.values())
        if free := [(i, axis) for i, axis in sizes if isinstance(shapes[i][axis], str)]:
            _check_sizes(built, model, other_sizes(model, example, free))
        elif sizes:
            built.notes.append("The inputs' size is fixed: the model's code depends on it.")
        return built

    attempts: list[tuple[Batch, list[Axis], list[Axis]]] = [(first, [], [])]
    if takes(model, few := first.repeated(TRACED_SAMPLES)):
        attempts.insert(0, (few, batch_axes(few), []))
        if any_size and (sizes := size_axes(model, few)):
            attempts.insert(0, (few, batch_axes(few), sizes))
    notes = []
    for example, batch, sizes in attempts[:-1]:
        try:
            built = attempt(example, batch, sizes)
            break
        except UserError as error:
            fixed = "inputs' size" if sizes else "batch size"
            notes.append(f"The {fixed} is fixed. When it was not: {error}")
    else:
        built = attempt(*attempts[-1])
    built.notes += notes
    return built


def build_pt2(
    model: nn.Module, example: Batch, batch: list[Axis], about: Mapping[str, Any]
) -> bytes:
    """For a model that is no task's, and has its samples along the axes `batch`."""
    built = _converted(model, example, batch, [], "pt2", about, "outputs")
    _check(built, model, example)
    return built.content


def _converted(
    model: nn.Module,
    example: Batch,
    batch: list[Axis],
    sizes: list[Axis],
    format: str,
    about: Mapping[str, Any],
    lone_output: str,
) -> Built:
    returned, names = example.cloned().run(model), input_names(model, example)
    outputs = output_names(returned, lone_output, names)
    program = capture_along(model, example, batch, sizes)
    inputs = dict(zip(names, input_shapes(program, batch), strict=True))
    if format == "pt2":
        return Built(content := pt2_bytes(program, about), load_pt2(content), inputs, outputs)
    from bayesnas.deploy.conversion import to_onnx

    in_order = iter(outputs)
    about = {**about, "returns": map_tensors(lambda _: next(in_order), returned)}
    content = to_onnx(program, inputs, outputs, about).SerializeToString()
    return Built(content, OnnxModule(content), inputs, outputs)


class _Refused(UserError):
    """The file raised an error, which is better than a wrong answer."""


def _check(built: Built, model: nn.Module, call: Batch) -> None:
    shapes = describe(call.inputs())
    try:
        outputs = call.cloned().run(built.module)
    except Exception as error:  # a guard of torch.export's, or any operator
        raise _Refused(f"The file fails on inputs of {shapes}: {first_line(error)}") from error
    if not (found := gap(outputs, call.cloned().run(model), call)) <= TOLERANCE:
        raise UserError(
            f"On inputs of {shapes}, the file's outputs differ from the model's by {found:.2g} "
            "of their size. Does the model draw random numbers, or keep a state between calls?"
        )


def _check_sizes(built: Built, model: nn.Module, calls: list[Batch]) -> None:
    """A network that pads odd sizes is captured without that step, and serves all even ones."""
    refused = []
    for call in calls:
        try:
            _check(built, model, call)
        except _Refused:
            refused.append(describe(call.inputs()))
            if len(refused) == len(calls):
                raise
    built.notes += [f"The file takes other sizes, but not all: {x} fails." for x in refused]
