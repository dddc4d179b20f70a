"""Running an exported graph from its JSON, with ATen's tensor operators and nothing else."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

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
# An export names the device that it was made on. Here, the inputs' device takes its place.
MODES: dict[str, Callable[..., AbstractContextManager[Any]]] = {
    "torch.ops.higher_order.wrap_with_autocast": lambda device, _, dtype, enabled, cache: (
        torch.autocast(device.type, dtype, enabled, cache)
    ),
    "torch.ops.higher_order.wrap_with_set_grad_enabled": lambda _, enabled: torch.set_grad_enabled(
        enabled
    ),
}


class Unsafe(Exception):
    """The archive holds something other than tensors and operators on them."""


class Program(nn.Module):
    """`tensors` has the weights and constants, by their names in the graph."""

    def __init__(self, graph: Json, tensors: dict[str, Tensor], input_name: str) -> None:
        super().__init__()
        self.graph, self.names, self.input_name = _Graph(graph), list(tensors), input_name
        for index, tensor in enumerate(tensors.values()):
            self.register_buffer(str(index), tensor)

    def forward(self, x: Tensor) -> Tensor:
        values = dict(zip(self.names, self._buffers.values(), strict=True)) | {self.input_name: x}
        return self.graph.run(values, x.device)[-1]  # changed buffers come before it


class _Graph:
    """Making one checks every call in it, and in the blocks inside it."""

    def __init__(self, graph: Json) -> None:
        self.inputs = [name for given in graph["inputs"] for name in _names(given)]
        self.outputs = graph["outputs"]
        self.steps = [_step(node) for node in graph["nodes"]]
        last_reader = {
            name: index
            for index, (_, node) in enumerate(self.steps)
            for given in node["inputs"]
            for name in _names(given["arg"])
        }
        self.spent: list[list[str]] = [[] for _ in self.steps]
        for name in last_reader.keys() - set(_names(self.outputs)):
            self.spent[last_reader[name]].append(name)

    def run(self, values: dict[str, Any], device: torch.device) -> list[Any]:
        for (function, node), spent in zip(self.steps, self.spent, strict=True):
            args, keywords = [], {}
            for given in node["inputs"]:
                value = _value(given["arg"], values, device)
                if given["kind"] == KEYWORD:
                    keywords[given["name"]] = value
                else:
                    args.append(value)
            if isinstance(function, _Block):
                results = function(device, *args)
            else:
                results = function(*args, **keywords)
                results = [results] if len(node["outputs"]) == 1 else results or []
            for output, result in zip(node["outputs"], results, strict=False):
                parts = result if "as_tensors" in output else [result]
                values.update(zip(_names(output), parts, strict=False))
            for name in spent:
                del values[name]
        return [_value(output, values, device) for output in self.outputs]


class _Block(NamedTuple):
    """A graph under `torch.autocast` or `torch.set_grad_enabled`, whose settings come first."""

    graph: _Graph
    mode: Callable[..., AbstractContextManager[Any]]
    settings: int

    def __call__(self, device: torch.device, *args: Any) -> list[Any]:
        values = dict(zip(self.graph.inputs, args[self.settings :], strict=True))
        with self.mode(device, *args[: self.settings]):
            return self.graph.run(values, device)


def _step(node: Json) -> tuple[Callable[..., Any] | _Block, Json]:
    if (mode := MODES.get(node["target"])) is None:
        return _function(node["target"]), node
    inputs = list(node["inputs"])
    (place,) = (index for index, given in enumerate(inputs) if "as_graph" in given["arg"])
    graph = _Graph(inputs.pop(place)["arg"]["as_graph"]["graph"])
    return _Block(graph, mode, place), node | {"inputs": inputs}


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
