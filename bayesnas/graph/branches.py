"""Find the residual branches that can be removed whole."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import fx
from torch.fx import Node

from bayesnas.graph.inplace import storage_owner
from bayesnas.graph.nodes import LAYERS, arguments, mutates, op_name, shape
from bayesnas.graph.samples import sample_layout


@dataclass(frozen=True)
class Branch:
    """`join` adds `end` to `shortcut`. `body` is every node, `end` too, that only `end` needs."""

    join: Node
    end: Node
    shortcut: Node
    body: frozenset[Node]


def find_branches(graph: fx.Graph) -> list[Branch]:
    """Each sum's operand with more layers of its own. Inner branches precede those around them."""
    inputs, *_, output = graph.nodes
    needs = {node: node.all_input_nodes for node in graph.nodes}
    overwritten = set()
    for write in filter(mutates, graph.nodes):
        # A write into a view has no reader of its own: it matters as long as the tensor does.
        overwritten.add(owner := storage_owner(write))
        needs[owner].append(write)
    roots = [inputs, output, *needs.keys() - _reach([output], needs.__getitem__)]

    def body(end: Node) -> frozenset[Node]:
        if len(end.users) > 1:
            return frozenset()
        return frozenset(needs.keys() - _reach(roots, lambda node: set(needs[node]) - {end}))

    branches = []
    for join in graph.nodes:
        if op_name(join) != "add" or join.kwargs or join in overwritten:
            continue
        operands = arguments(join)
        if len(join.all_input_nodes) != 2 or not all(
            shape(operand) == shape(join) and sample_layout(operand) for operand in operands
        ):
            continue
        bodies = [body(operand) for operand in operands]
        depths = [sum(op_name(node) in LAYERS for node in nodes) for nodes in bodies]
        side = depths.index(max(depths))
        # A position embedding grows with the batch too, but is no shortcut.
        if depths[0] != depths[1] and inputs in _reach([operands[1 - side]], _tensor_inputs):
            branches.append(Branch(join, operands[side], operands[1 - side], bodies[side]))
    return branches


def _tensor_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if shape(source) is not None]


def _reach(roots: list[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    seen, frontier = set(roots), list(roots)
    while frontier:
        for node in neighbours(frontier.pop()):
            if node not in seen:
                seen.add(node)
                frontier.append(node)
    return seen
