"""Find the residual branches that can be removed whole."""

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
    overwritten = {storage_owner(node) for node in graph.nodes if mutates(node)}
    branches = []
    for join in graph.nodes:
        if op_name(join) != "add" or join.kwargs or join in overwritten:
            continue
        operands = arguments(join)
        if len(join.all_input_nodes) != 2 or not all(
            shape(operand) == shape(join) and sample_layout(operand) for operand in operands
        ):
            continue
        bodies = [_body(operand) for operand in operands]
        depths = [sum(op_name(node) in LAYERS for node in body) for body in bodies]
        side = depths.index(max(depths))
        if depths[0] != depths[1] and _reads_input_values(operands[1 - side]):
            branches.append(Branch(join, operands[side], operands[1 - side], bodies[side]))
    return branches


def _body(end: Node) -> frozenset[Node]:
    if len(end.users) > 1 or end.op == "placeholder":
        return frozenset()
    body, frontier = {end}, [end]
    while frontier:
        for source in frontier.pop().all_input_nodes:
            if source.op != "placeholder" and source not in body and body >= source.users.keys():
                body.add(source)
                frontier.append(source)
    return frozenset(body)


def _reads_input_values(node: Node) -> bool:
    """False for a position embedding, which grows with the batch but is no shortcut."""
    seen, frontier = {node}, [node]
    while frontier:
        current = frontier.pop()
        if current.op == "placeholder":
            return True
        sources = {n for n in current.all_input_nodes if shape(n) is not None} - seen
        seen |= sources
        frontier += sources
    return False
