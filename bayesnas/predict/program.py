"""Running an exported graph from its JSON, with ATen's tensor operators and nothing else."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._export.serde import serialize

Json = Any

_ON_SIZES = "add sub mul floordiv truediv mod neg eq ne lt le gt ge and_ or_"
SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ON_SIZES.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("max", "min", "not")},
    "torch.sym_int": int,
    "torch.sym_float": float,
    "math.trunc": math.trunc,
}
INPUT_AND_OUTPUT = ("from_file", "save", "_print")
ENUMS: dict[str, Any] = {
    "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
}
NESTED = ("as_sym_int", "as_sym_bool", "as_sym_float", "as_optional_tensor")
KEYWORD = 2


class Unsafe(Exception):
    """The archive holds something other than tensors and operators on them."""


class Program(nn.Module):
    """`tensors` has the weights and constants, by their names in the graph."""

    def __init__(self, graph: Json, tensors: dict[str, Tensor], input_name: str) -> None:
        super().__init__()
        self.steps = [(_function(node["target"]), node) for node in graph["nodes"]]
        self.names, self.input_name = list(tensors), input_name
        for index, tensor in enumerate(tensors.values()):
            self.register_buffer(str(index), tensor)
        self.output = graph["outputs"][-1]  # changed buffers come before it
        last_reader = {
            name: index
            for index, node in enumerate(graph["nodes"])
            for given in node["inputs"]
            for name in _names(given["arg"])
        }
        self.spent: list[list[str]] = [[] for _ in self.steps]
        for name in last_reader.keys() - set(_names(self.output)):
            self.spent[last_reader[name]].append(name)

    def forward(self, x: Tensor) -> Tensor:
        values = dict(zip(self.names, self._buffers.values(), strict=True)) | {self.input_name: x}
        for (function, node), spent in zip(self.steps, self.spent, strict=True):
            args, keywords = [], {}
            for given in node["inputs"]:
                value = _value(given["arg"], values, x.device)
                if given["kind"] == KEYWORD:
                    keywords[given["name"]] = value
                else:
                    args.append(value)
            results = function(*args, **keywords)
            results = [results] if len(node["outputs"]) == 1 else results or []
            for output, result in zip(node["outputs"], results, strict=False):
                parts = result if "as_tensors" in output else [result]
                values.update(zip(_names(output), parts, strict=False))
            for name in spent:
                del values[name]
        return _value(self.output, values, x.device)


def _function(target: str) -> Callable[..., Any]:
    if target in SIZE_FUNCTIONS:
        return SIZE_FUNCTIONS[target]
    match target.split("."):
        case ["torch", "ops", "aten", name, overload] if name not in INPUT_AND_OUTPUT:
            function = getattr(getattr(torch.ops.aten, name, None), overload, None)
            if isinstance(function, torch._ops.OpOverload):
                return function
    raise Unsafe(f"it calls {target}, which is not an ATen tensor operator")


def _value(argument: Json, values: dict[str, Any], device: torch.device) -> Any:
    ((kind, content),) = argument.items()
    if kind.endswith("s"):
        return [_value({kind[:-1]: item}, values, device) for item in content]
    if kind in NESTED:
        return _value(content, values, device)
    if kind in ENUMS:
        return ENUMS[kind][content]
    match kind:
        case "as_tensor":
            return values[content["name"]]
        case "as_name":
            return values[content]
        case "as_float":
            return float(content)  # infinities are written as strings
        case "as_device":
            return device
        case "as_none":
            return None
        case "as_int" | "as_bool" | "as_string":
            return content
    raise ValueError(f"an argument is of the unknown kind {kind}")


def _names(argument: Json) -> Iterator[str]:
    """Of the values that an argument refers to."""
    if isinstance(argument, list):
        for item in argument:
            yield from _names(item)
    elif isinstance(argument, dict):
        for key, content in argument.items():
            yield from [content] if key in ("name", "as_name") else _names(content)
