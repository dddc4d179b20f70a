"""An ONNX graph in which any one layer can be rounded to 8 bits, to see what that alone does.

Quantising and loading a file for each layer would take minutes.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bayesnas.deploy.int8 import STATIC, Quantiser

ROUNDED_LAYER = "rounded_layer"  # the further input: a layer's place in `Quantiser.layers`
LARGEST = 127


def switchable(quantiser: Quantiser) -> bytes:
    model = onnx.ModelProto()
    model.CopyFrom(quantiser.model)
    graph, places = model.graph, {name: place for place, name in enumerate(quantiser.layers)}
    graph.input.append(helper.make_tensor_value_info(ROUNDED_LAYER, onnx.TensorProto.INT64, []))
    before_relu = {node.input[0] for node in graph.node if node.op_type == "Relu"}
    del graph.node[:]
    for node in quantiser.model.graph.node:
        if node.name not in places or node.op_type == "LSTM":  # which has several results
            graph.node.append(node)
            continue
        result, weight = node.output[0], quantiser.layers[node.name][1]
        graph.initializer.append(_constant(places[node.name], place := f"{result}.place"))
        rounded = _rounded_layer(node, weight, result in before_relu)
        plain = [_variant(node, list(node.input), f"{result}.plain")]
        branches = {"then_branch": _branch(rounded), "else_branch": _branch(plain)}
        graph.node.append(helper.make_node("Equal", [ROUNDED_LAYER, place], [f"{result}.chosen"]))
        graph.node.append(helper.make_node("If", [f"{result}.chosen"], [result], None, **branches))
    return model.SerializeToString()


def _rounded_layer(
    node: onnx.NodeProto, weight: onnx.TensorProto, before_relu: bool
) -> list[onnx.NodeProto]:
    stem, inputs = node.output[0], list(node.input)
    steps = _rounding(inputs[0], f"{stem}.input")  # for an embedding, that is its table
    inputs[0] = f"{stem}.input"
    if node.op_type != "Gather":
        steps += _rounding_channels(weight, 0 if node.op_type in STATIC else -1, f"{stem}.weight")
        inputs[1] = f"{stem}.weight"
    steps.append(_variant(node, inputs, result := f"{stem}.result"))
    if node.op_type not in STATIC:
        return steps
    if before_relu:  # the quantiser spends no levels on what that removes
        steps.append(helper.make_node("Relu", [result], [result := f"{stem}.positive"]))
    return steps + _rounding(result, f"{stem}.output")


def _rounding(source: str, target: str) -> list[onnx.NodeProto]:
    parts = [f"{target}.{part}" for part in ("levels", "scale", "zero")]
    return [
        helper.make_node("DynamicQuantizeLinear", [source], parts),
        helper.make_node("DequantizeLinear", parts, [target]),
    ]


def _rounding_channels(weight: onnx.TensorProto, axis: int, target: str) -> list[onnx.NodeProto]:
    values = numpy_helper.to_array(weight)
    others = tuple(np.delete(np.arange(values.ndim), axis))
    scale = np.abs(values).max(others, keepdims=True).clip(min=1e-30) / LARGEST
    parts = {"levels": np.round(values / scale).astype(np.int8), "scale": scale.ravel()}
    names = [f"{target}.{part}" for part in parts]
    return [
        *(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(part))
            for name, part in zip(names, parts.values(), strict=True)
        ),
        helper.make_node("DequantizeLinear", names, [target], axis=axis),
    ]


def _variant(node: onnx.NodeProto, inputs: list[str], output: str) -> onnx.NodeProto:
    variant = helper.make_node(node.op_type, inputs, [output])
    variant.attribute.extend(node.attribute)
    return variant


def _branch(nodes: list[onnx.NodeProto]) -> onnx.GraphProto:
    result = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
    return helper.make_graph(nodes, result.name, [], [result])


def _constant(number: int, name: str) -> onnx.TensorProto:
    return numpy_helper.from_array(np.array(number, np.int64), name)
