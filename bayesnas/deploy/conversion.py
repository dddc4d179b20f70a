"""A captured model as an ONNX graph."""

import ast
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from torch.export import ExportedProgram

from bayesnas.deploy.capture import Shape
from bayesnas.deploy.formats import ABOUT, ABOUT_FORMAT
from bayesnas.deploy.quiet import quiet
from bayesnas.errors import UserError, first_line

OPSET = 20  # the first with Gelu
MOST_BYTES = 2**31  # of a protocol buffer


def to_onnx(
    program: ExportedProgram,
    inputs: Mapping[str, Shape],
    outputs: Sequence[str],
    about: Mapping[str, Any],
) -> onnx.ModelProto:
    """Each node is named after the module that it comes from."""
    try:
        with quiet():
            converted = torch.onnx.export(
                program,
                input_names=list(inputs),
                output_names=outputs,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"The model cannot be converted to ONNX: {cause}") from error
    assert converted is not None
    graph = converted.model.graph
    if sum(x.const_value.nbytes for x in graph.initializers.values() if x.const_value) > MOST_BYTES:
        raise UserError("An ONNX file holds at most 2 GB of weights: export the model as .pt2.")
    model = converted.model_proto
    _name_axes(model.graph, inputs)
    _name_nodes(model.graph)
    _keep_sums_apart(model.graph)
    onnx.helper.set_model_props(model, {ABOUT: json.dumps({"format": ABOUT_FORMAT, **about})})
    return model


def file_of(graph: onnx.GraphProto) -> bytes:
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    return onnx.helper.make_model_gen_version(graph, opset_imports=opsets).SerializeToString()


def _keep_sums_apart(graph: onnx.GraphProto) -> None:
    """onnxruntime fuses a residual `Add` and a layer norm into a kernel that takes ten times as
    long on a CPU as the two did. It leaves the equivalent `Sum` alone.
    """
    normalised = {node.input[0] for node in graph.node if node.op_type == "LayerNormalization"}
    biases = {weight.name for weight in graph.initializer}
    for node in graph.node:
        if node.op_type == "Add" and node.output[0] in normalised and biases.isdisjoint(node.input):
            node.op_type = "Sum"


def _name_axes(graph: onnx.GraphProto, inputs: Mapping[str, Shape]) -> None:
    names = {
        axis.dim_param: str(name)
        for value in graph.input
        for axis, name in zip(value.type.tensor_type.shape.dim, inputs[value.name], strict=True)
        if axis.dim_param
    }
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param in names:
                axis.dim_param = names[axis.dim_param]


def _name_nodes(graph: onnx.GraphProto) -> None:
    seen: Counter[str] = Counter()
    for node in graph.node:
        notes = {entry.key: entry.value for entry in node.metadata_props}
        scopes = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))
        # A convolution that took in its norm has lost its scopes, but not its weight's name.
        weights = [x.removesuffix(".weight") for x in node.input if x.endswith(".weight")]
        module = scopes[-2] if len(scopes) > 1 else ""
        module = weights[0] if weights and (node.op_type == "Conv" or not module) else module
        seen[name := f"{module}/{node.op_type}"] += 1
        node.name = name if seen[name] == 1 else f"{name}_{seen[name]}"
        del node.metadata_props[:]  # they hold this machine's paths
    del graph.metadata_props[:]
