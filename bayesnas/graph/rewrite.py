"""Write the graph of the network that keeps a given set of units."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx import Node

from bayesnas.graph.coupling import Coupling
from bayesnas.graph.inplace import overwrite_with_relu
from bayesnas.graph.nodes import (
    arguments,
    call_before,
    copy_graph,
    op_name,
    read_before,
    replace,
    shape,
)
from bayesnas.graph.units import Mask

aten = torch.ops.aten


def offset_name(node: Node) -> str:
    """The buffer, if there is one, that is added to the node's result."""
    return f"surgery.{node.name}_offset"


def scale_name(node: Node) -> str:
    """The buffer, if there is one, that multiplies the node's result."""
    return f"surgery.{node.name}_scale"


@dataclass
class Rewritten:
    graph: fx.Graph
    copies: Mapping[Node, Node]
    """The counterpart of each node of the dense graph that is left."""
    indices: dict[str, Tensor]
    """The features that each selecting layer reads."""


def rewrite(coupling: Coupling, exists: Mask, state: Container[str]) -> Rewritten:
    """The dense graph with new sizes, less removed branches, plus the corrections in `state`."""
    graph, copies = copy_graph(coupling.graph)
    left = {n: copy for n, copy in copies.items() if exists[coupling.enclosing_branch(n)]}
    for node, resize in coupling.flow.resizers.items():
        if node in left:
            resize(left[node], lambda ids: int(exists[coupling.units(ids)].sum()))

    indices = {}
    for layer in coupling.selectors:
        columns = coupling.columns(layer)
        kept = exists[columns][exists[coupling.parents[columns]]]
        if layer.node in left and not kept.all():
            copy, name = left[layer.node], f"surgery.{layer.node.name}_features"
            indices[name] = torch.from_numpy(np.flatnonzero(kept))
            selection = (copy.args[0], 1, read_before(copy, name))
            copy.update_arg(0, call_before(copy, aten.index_select.default, *selection))

    for layer in coupling.flow.layers:
        if layer.node in left and op_name(layer.node) == "conv2d":
            _subsample_first(left[layer.node], shape(layer.weight)[2:])

    for node, copy in left.items():
        # The last one inserted runs first: a scale also multiplies the offset.
        for name, operator in (scale_name(node), aten.mul), (offset_name(node), aten.add):
            if name in state:
                _follow_with(copy, operator.Tensor, name)

    for unit, branch in coupling.branches.items():
        if branch.join in left and not exists[unit]:
            join = left.pop(branch.join)
            replace(join, arguments(join)[branch.join.args.index(branch.shortcut)])
    for node, copy in reversed(list(copies.items())):
        if not exists[coupling.enclosing_branch(node)]:
            graph.erase_node(copy)
    overwrite_with_relu(graph)
    return Rewritten(graph, left, indices)


def _subsample_first(conv: Node, kernel: tuple[int, ...]) -> None:
    """oneDNN corrupts memory in the gradient of a narrow, strided, channels-last 1x1 conv."""
    x, _, _, stride, padding, *_ = arguments(conv)
    if max(kernel) == 1 and max(stride) > 1 and not any(padding):
        for axis, step in (2, stride[0]), (3, stride[-1]):
            x = call_before(conv, aten.slice.Tensor, x, axis, None, None, step)
        conv.update_arg(0, x)
        conv.update_arg(3, [1, 1])


def _follow_with(node: Node, operator: torch._ops.OpOverload, buffer: str) -> None:
    following = node.next
    result = call_before(following, operator, node, read_before(following, buffer))
    node.replace_all_uses_with(result, lambda user: user is not result)
