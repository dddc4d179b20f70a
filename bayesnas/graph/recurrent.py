"""Split a graph's recurrent operators so that each pass has its own width, and fuse them again."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from bayesnas.graph.cells import KINDS, Emit, as_passes, fused_recur, has_passes, recur
from bayesnas.graph.nodes import arguments, call_before, copy_graph, op_name, replace

aten = torch.ops.aten


def split_recurrent(graph: fx.Graph, one_pass: Callable[..., list[Node]]) -> int:
    """Write each recurrent operator as passes, `one_pass(emit, kind, ...)`, and count them.

    The new nodes get captured values. `emit` takes `value=` where working it out would be slow.
    """
    nodes = [node for node in graph.nodes if op_name(node) in KINDS and has_passes(node.args)]
    for node in nodes:
        emit, kind = partial(_emit, node), op_name(node)
        results = as_passes(emit, kind, node.args, partial(one_pass, emit, kind))
        for item in list(node.users):
            replace(item, results[arguments(item)[1]])
        graph.erase_node(node)
        for stacked in results[1:]:
            # Through the stack, the widths of all passes would be tied together.
            for user in list(stacked.users):
                if op_name(user) == "select" and user.args[1] in (0, -3):
                    replace(user, stacked.args[0][user.args[2]])
    return len(nodes)


def prunable_pass(
    emit: Emit, kind: str, driven: Node, weight: Node, bias: Node | None, state: list[Any]
) -> list[Node]:
    """A state of zeros is left out, so that it ties no widths together either."""
    at_rest = all(op_name(part.args[0]) in ("zeros", "new_zeros") for part in state)
    like, units = driven.meta["val"], state[0].meta["val"].shape[1]
    values = [like.new_empty(*like.shape[:2], units), *(part.meta["val"] for part in state)]
    results = emit(recur, driven, weight, bias, None if at_rest else state, kind, value=values)
    return [emit(operator.getitem, results, index) for index in range(len(values))]


def fused(graph: fx.Graph) -> fx.Graph:
    """`graph`, or a copy in which each pass takes in the linear layer before it."""
    if not any(node.target is recur for node in graph.nodes):
        return graph
    graph, _ = copy_graph(graph)
    for node in [node for node in graph.nodes if node.target is recur]:
        driven = linear = arguments(node)[0]
        if op_name(driven) == "add":  # the mean of removed units, which had no bias to go into
            linear, offset = arguments(driven)
            offset, bias = call_before(node, aten.flatten.using_ints, offset), linear.args[2]
            bias = offset if bias is None else call_before(node, aten.add.Tensor, bias, offset)
        else:
            bias = linear.args[2]
        node.target, node.args = fused_recur, ((*linear.args[:2], bias), *node.args[1:])
        for unused in dict.fromkeys([driven, linear]):
            graph.erase_node(unused)
    return graph


def _emit(original: Node, target: Any, *args: Any, value: Any = None) -> Node:
    node = call_before(original, target, *args)
    if value is None:
        # Only the training flag has no captured value.
        value = target(*fx.map_arg(args, lambda source: source.meta.get("val", False)))
    node.meta = original.meta | {"val": value}
    return node
