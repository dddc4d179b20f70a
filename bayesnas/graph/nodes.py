"""Read and edit the nodes of a recorded graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx import Node

RESHAPES = {"reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "reshape_as"}


def op_name(node: Any) -> str:
    """`conv2d` for any overload of `aten.conv2d`, or a function's name; "" if it is no call."""
    if not isinstance(node, Node) or isinstance(node.target, str):
        return ""
    if isinstance(node.target, OpOverload):
        return str(node.target.overloadpacket).removeprefix("aten.")
    return node.target.__name__


def arguments(node: Node) -> tuple[Any, ...]:
    """`node.args`, whose types each operator's schema guarantees."""
    return node.args


def argument(node: Node, name: str) -> Any:
    """An argument by its name in the operator's schema, or None if it has no such argument."""
    names = [entry.name for entry in node.target._schema.arguments]  # type: ignore[union-attr]
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}.get(name)


def without_data(value: Any) -> Any:
    """What a node keeps of its result: tensors on the meta device."""
    if isinstance(value, list | tuple):
        return [without_data(item) for item in value]
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return None


def shape(node: Any) -> Any:
    """A list of shapes for several tensors, None for no tensor."""

    def of(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [of(item) for item in value]
        return tuple(value.shape) if isinstance(value, Tensor) else None

    return of(node.meta.get("val"))


def is_state(node: Any) -> bool:
    """Whether `node` reads a tensor that a module holds, and is named for it."""
    return isinstance(node, Node) and node.op == "get_attr" and "constant" not in node.meta


def is_private_state(node: Any) -> bool:
    """Whether `node` reads a tensor that can change without affecting a second operator."""
    return is_state(node) and len(node.users) == 1


def describe(node: Node) -> str:
    """The operator and the module that called it, for messages."""
    name = op_name(node) or node.name
    return f"{name} in {node.meta['module']}" if node.meta.get("module") else name


def replace(node: Node, replacement: Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def reachable(roots: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    frontier = list(seen := set(roots))
    while frontier:
        for node in neighbours(frontier.pop()):
            if node not in seen:
                seen.add(node)
                frontier.append(node)
    return seen


def sources_of(roots: Iterable[Node]) -> set[Node]:
    return reachable(roots, lambda node: node.all_input_nodes)


def depending_on_inputs(graph: fx.Graph) -> set[Node]:
    return reachable(graph.find_nodes(op="placeholder"), lambda node: node.users)
