"""Split a graph's recurrent operators into a pass for each layer and direction."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from bayesnas.graph.nodes import arguments, op_name, replace
from bayesnas.graph.recurrent_steps import KINDS, Emit, as_passes, has_passes, recur


def split_recurrent(graph: fx.Graph, one_pass: Callable[..., list[Node]]) -> int:
    """Write each recurrent operator as passes, `one_pass(emit, kind, ...)`, and count them.

    `emit` takes `value=` where working out a new node's shape would be slow.
    """
    nodes = [node for node in graph.nodes if op_name(node) in KINDS and has_passes(node.args)]
    for node in nodes:
        emit, kind = partial(_emit, node), op_name(node)
        results = as_passes(emit, kind, node.args, partial(one_pass, emit, kind))
        for item in list(node.users):
            if index := arguments(item)[1]:
                replace(item, results[index])
            else:  # it stays, as the result of its module's call
                item.target, item.args = torch.ops.aten.alias.default, (results[0],)
        graph.erase_node(node)
        for stacked in results[1:]:
            # Through the stack, the units of all passes would be tied together.
            for user in list(stacked.users):
                if op_name(user) == "select" and user.args[1] in (0, -3):
                    replace(user, stacked.args[0][user.args[2]])
    return len(nodes)


def prunable_pass(
    emit: Emit, kind: str, driven: Node, weight: Node, bias: Node | None, state: list[Any]
) -> list[Node]:
    """A state of zeros takes its width from the first pass, and ties no units together."""
    at_rest = all(_is_zeros(part.args[0]) and part.args[2] for part in state)
    like, units = driven.meta["val"], state[0].meta["val"].shape[1]
    values = [like.new_empty(*like.shape[:2], units), *(part.meta["val"] for part in state)]
    results = emit(recur, driven, weight, bias, None if at_rest else state, kind, value=values)
    return [emit(operator.getitem, results, index) for index in range(len(values))]


def _is_zeros(node: Any) -> bool:
    moved = op_name(node) in ("to", "detach")
    return _is_zeros(node.args[0]) if moved else op_name(node) in ("zeros", "new_zeros")


def _emit(original: Node, target: Any, *args: Any, value: Any = None) -> Node:
    with original.graph.inserting_before(original):
        node = original.graph.call_function(target, args)
    if value is None:
        value = target(*fx.map_arg(args, lambda source: source.meta["val"]))
    seconds = original.meta["seconds"] if target is recur else 0.0
    node.meta = original.meta | {"val": value, "stack": original.name, "seconds": seconds}
    return node
