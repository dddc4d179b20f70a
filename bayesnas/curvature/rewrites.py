"""Edits that give a recorded graph the model's own derivatives, in operators that have rules."""

from typing import Any

import torch
from torch.fx import Graph, Node

from bayesnas.graph.nodes import op_name
from bayesnas.graph.writes import overwritten

aten = torch.ops.aten


def make_differentiable(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.meta.get("untracked"):
            _bypass(node)
        elif op_name(node) in ("dropout", "feature_dropout") and node.args[2]:
            _split_dropout(node)


def _bypass(write: Node) -> None:
    """After a write under `no_grad`, gradients reach the old value as if nothing had changed."""
    old, *others = write.args
    fixed = _before(write, aten.detach.default, old)
    new = _before(write, aten.detach.default, _like(write, fixed, *others))
    write.target, write.kwargs = overwritten, {}
    write.args = (old, old, new, aten.detach.default, (), {}, None)


def _split_dropout(dropout: Node) -> None:
    """Dropout that stays on in eval mode becomes a product, whose rule can square the mask."""
    values, *settings = dropout.args
    mask = _like(dropout, _before(dropout, aten.ones_like.default, values), *settings)
    dropout.target, dropout.args = aten.mul.Tensor, (values, mask)


def _like(node: Node, *args: Any) -> Node:
    return _before(node, node.target, *args, **node.kwargs)


def _before(node: Node, target: Any, /, *args: Any, **kwargs: Any) -> Node:
    """A new node with a result of the same shape."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args, kwargs)
    new.meta = node.meta
    return new
