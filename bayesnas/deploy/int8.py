"""onnxruntime's quantiser, in the form that is fastest for each kind of layer.

Convolutions get fixed ranges from the calibration set, as do the sums and pools between them, so
that activations stay in 8 bits. Linear layers find their inputs' range in each call: a
transformer's outliers vary too much for a fixed one.
"""

import tempfile
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.onnx_model import ONNXModel

from bayesnas.deploy.conversion import file_of
from bayesnas.deploy.quiet import quiet
from bayesnas.deploy.runtime import open_session
from bayesnas.errors import UserError, first_line
from bayesnas.task import Batch

Feed = dict[str, Any]
STATIC, DYNAMIC = ("Conv",), ("MatMul", "Gather", "LSTM")
BETWEEN_CONVOLUTIONS = ("Add", "Relu", "Clip", "MaxPool", "AveragePool", "Concat", "Resize")


class Quantiser:
    """`layers` has, by name, each node of the float `model` that can be int8, and its weight."""

    def __init__(self, content: bytes, calls: Sequence[Batch]) -> None:
        self.model = onnx.load_from_string(content)
        editor = ONNXModel(self.model)
        editor.replace_gemm_with_matmul()  # as the quantiser would, under other names
        _fold_transposes(self.model.graph)
        editor.remove_unused_constant()
        graph = self.model.graph
        del graph.value_info[:]  # the weights that were transposed have other shapes now
        floats = {x.name: x for x in graph.initializer if x.data_type == x.FLOAT}
        self.layers = {}
        for node in (node for node in graph.node if node.op_type in (*STATIC, *DYNAMIC)):
            weight = floats.get(node.input[0 if node.op_type == "Gather" else 1])
            if weight is not None and len(weight.dims) > 1:
                self.layers[node.name] = node, weight
        names = [value.name for value in graph.input]
        self.feeds: list[Feed] = [
            {name: x.numpy() for name, x in zip(names, call.inputs(), strict=True)}
            for call in calls
        ]

    def __call__(self, in_float: Collection[str] = ()) -> bytes:
        """The file in which all other layers are int8."""
        chosen = {name: node for name, (node, _) in self.layers.items() if name not in in_float}
        static = self._with_joins([n for n, node in chosen.items() if node.op_type in STATIC])
        dynamic = [name for name, node in chosen.items() if node.op_type in DYNAMIC]
        weights = {"per_channel": True, "reduce_range": _saturates()}
        with tempfile.TemporaryDirectory() as folder, quiet():
            onnx.save(self.model, file := Path(folder, "model.onnx"))
            try:
                if static:
                    quantization.quantize_static(
                        file,
                        file,
                        _Reader(self.feeds),
                        op_types_to_quantize=[*STATIC, *BETWEEN_CONVOLUTIONS],
                        nodes_to_quantize=static,
                        activation_type=quantization.QuantType.QUInt8,
                        **weights,
                    )
                if dynamic:
                    quantization.quantize_dynamic(
                        file, file, list(DYNAMIC), nodes_to_quantize=dynamic, **weights
                    )
            except Exception as error:
                raise UserError(f"The model cannot be quantised: {first_line(error)}") from error
            return file.read_bytes()

    def _with_joins(self, convolutions: list[str]) -> list[str]:
        """Also the nodes that only pass on or combine what convolutions give."""
        names = []
        convolved: set[str] = set()
        rounded: set[str] = set()
        for node in self.model.graph.node:
            data = node.input if node.op_type in ("Add", "Concat") else node.input[:1]
            joins = node.op_type in BETWEEN_CONVOLUTIONS and convolved.issuperset(data)
            if joins or node.op_type in STATIC:
                convolved.update(node.output)
            if node.name in convolutions or (joins and rounded.issuperset(data)):
                names.append(node.name)
            # One float branch must not make the whole residual stream after it float.
            if node.name in names or (joins and rounded.intersection(data)):
                rounded.update(node.output)
        return names


def _fold_transposes(graph: onnx.GraphProto) -> None:
    """A language model's head reads the embeddings transposed, and so would stay in float."""
    weights = {x.name: x for x in graph.initializer}
    for node in [x for x in graph.node if x.op_type == "Transpose" and x.input[0] in weights]:
        order = node.attribute[0].ints if node.attribute else None
        values = numpy_helper.to_array(weights[node.input[0]]).transpose(order)
        graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)


@cache
def _saturates() -> bool:
    """Without VNNI, x86 adds two products in 16 bits, and weights must make do with 7."""
    inputs, weight = np.full((4, 64), 255, np.uint8), np.full((64, 64), 127, np.int8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "trial",
        [helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, inputs.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.INT32, None)],
        [numpy_helper.from_array(weight, "w")],
    )
    (sums,) = open_session(file_of(graph)).run(None, {"x": inputs})
    return not np.array_equal(sums, inputs.astype(np.int32) @ weight)


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)
