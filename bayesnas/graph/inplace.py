"""Take in-place operators out of a graph for analysis, and put the profitable ones back."""

import operator

import torch
from torch import fx
from torch.fx import Node

from bayesnas.graph.nodes import LAYERS, arguments, mutates, op_name


def storage_owner(node: Node) -> Node:
    """The node that allocated the memory which `node` returns or views."""
    while True:
        schema = getattr(node.target, "_schema", None)
        aliases = schema and schema.returns and schema.returns[0].alias_info
        if not aliases and node.target is not operator.getitem:
            return node
        node = arguments(node)[0]


def remove_mutation(graph: fx.Graph) -> None:
    """Make each in-place operator return a new tensor, unless an alias reads the change later."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    aliases: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        owner = storage_owner(node)
        if mutates(node) and owner.op != "get_attr":
            readers = (user for alias in aliases.get(owner, ()) for user in alias.users)
            packet = getattr(torch.ops.aten, op_name(node).removesuffix("_"), None)
            pure = getattr(packet, node.target._overloadname, None)
            if pure and all(order[reader] <= order[node] for reader in readers):
                node.target, owner = pure, node
        aliases.setdefault(owner, []).append(node)


def overwrite_with_relu(graph: fx.Graph) -> None:
    """Let ReLU overwrite results that neither another operator nor autograd reads."""
    for node in graph.nodes:
        if op_name(node) == "relu":
            source = node.args[0]
            if len(source.users) == 1 and op_name(source) in LAYERS | {"batch_norm", "add"}:
                node.target = torch.ops.aten.relu_.default
