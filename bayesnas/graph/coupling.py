"""Derive from a graph the units that can be removed, and the positions that each one owns.

Every position along every axis of every tensor gets an id. Each operator's rule ties the ids that
must go together and fixes those that it cannot lose. A free class that a layer reads is a unit.
"""

import operator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx import Node
from torch.utils import _pytree as pytree

from bayesnas.graph import compute_rules, shape_rules  # noqa: F401  (they fill RULES)
from bayesnas.graph.branches import find_branches
from bayesnas.graph.cells import recur
from bayesnas.graph.flow import RULES, Flow, Layer, NoRule
from bayesnas.graph.modes import drop_path
from bayesnas.graph.nodes import arguments, describe, is_private_state, mutates, op_name, shape
from bayesnas.graph.ties import Ids

FIXED = -1
"""The unit of positions that always stay. Per-unit arrays get a last entry for it to index."""


class Coupling:
    """Units are numbered channels (or heads, or groups) first, then features, then branches."""

    def __init__(self, graph: fx.Graph, *, cut_layer_norms: bool, select_features: bool) -> None:
        self.graph = graph
        self.flow = flow = Flow(cut_layer_norms)
        for node in graph.nodes:
            flow.axes[node] = _apply_rule(flow, node)
        flow.ties.settle()
        _fix_unremovable(flow)
        self.selectors = [x for x in flow.layers if select_features and _reads_features(flow, x)]
        """The linear layers whose input features can go one by one."""
        for layer in self.selectors:
            rows, columns = flow.axes[layer.weight]
            flow.axes[layer.weight] = [rows, flow.ties.new(len(columns))]

        ids = np.arange(flow.ties.size)
        free = flow.ties.free(ids)
        classes, numbers = np.unique(flow.ties.classes(ids[free]), return_inverse=True)
        self._units = np.full(len(ids), FIXED)
        self._units[free] = numbers
        self.branches = dict(enumerate(find_branches(graph), len(classes)))
        self.count = len(classes) + len(self.branches)

        self._enclosing: dict[Node, int] = {}
        for unit, branch in reversed(self.branches.items()):
            self._enclosing |= dict.fromkeys(branch.body, unit)
        self.parents = np.full(self.count + 1, FIXED)
        """What a unit cannot outlive: a feature its channel, a branch the one around it."""
        for layer in self.selectors:
            self.parents[self.columns(layer)] = self.units(flow.axes[layer.source][-1])
        for unit, branch in self.branches.items():
            self.parents[unit] = self.enclosing_branch(branch.join)

    def units(self, ids: Ids) -> Ids:
        """The unit that owns each position."""
        return self._units[ids]

    def columns(self, layer: Layer) -> Ids:
        return self.units(self.flow.columns(layer))

    def enclosing_branch(self, node: Node) -> int:
        return self._enclosing.get(node, FIXED)

    def lineages(self) -> Ids:
        """`[depth, count + 1]`: each unit, its parent, and so on. It exists if all are kept."""
        rows = [np.append(np.arange(self.count), FIXED)]
        while (self.parents[rows[-1]] != FIXED).any():
            rows.append(self.parents[rows[-1]])
        return np.stack(rows)

    def left_whole(self) -> dict[str, str]:
        """Why, for each layer none of whose outputs can be removed."""
        outputs = {layer.name: self.flow.outputs(layer) for layer in self.flow.layers}
        return {
            name: self.flow.ties.reason(ids)
            for name, ids in outputs.items()
            if (self.units(ids) == FIXED).all()
        }


def _apply_rule(flow: Flow, node: Node) -> Any:
    if node.op == "get_attr":
        return flow.fresh(shape(node))
    if node.target is operator.getitem and flow.inputs(node)[0] is not None:
        return flow.inputs(node)[0][arguments(node)[1]]
    if node.target is drop_path:
        return flow.inputs(node)[0]
    if node.target is recur:
        return compute_rules.recurrence(flow, node)
    if node.target is getattr:
        return None
    rule = RULES.get(op_name(node))
    if torch.Tag.pointwise in getattr(node.target, "tags", ()) and isinstance(shape(node), tuple):
        rule = compute_rules.elementwise
    if rule and not mutates(node):
        with suppress(NoRule):
            return rule(flow, node)
    result = flow.fresh(shape(node))
    touched = pytree.tree_leaves([result, *(flow.axes[n] for n in node.all_input_nodes)])
    ends = {"placeholder": "tied to the model's input", "output": "the model's output"}
    reason = ends.get(node.op, f"no rule for {describe(node)}")
    flow.ties.fix([ids for ids in touched if ids is not None], reason)
    return result


def _fix_unremovable(flow: Flow) -> None:
    """Fix the classes that fill an axis alone, and those that no gate would reach."""
    ties = flow.ties
    for ids in pytree.tree_leaves(list(flow.axes.values())):
        if ids is not None and len(ids) and np.ptp(ties.classes(ids)) == 0:
            ties.fix([ids], "its channels can only go all at once")
    classes = ties.classes(np.arange(ties.size))
    read = np.zeros(ties.size, dtype=bool)
    for layer in flow.layers:
        read[classes[flow.columns(layer)]] = True
    ties.fix([np.flatnonzero(~read[classes])], "no convolution or linear layer reads it")


def _reads_features(flow: Flow, layer: Layer) -> bool:
    """Whether a linear layer reads a flattened feature map, or the model's input."""
    sizes = shape(layer.source)
    if len(sizes) != 2 or sizes[0] != 1 or sizes[1] == 1 or not is_private_state(layer.weight):
        return False
    if not compute_rules.has_samples_apart_from(layer.source, 1):
        return False
    columns = flow.columns(layer)
    channels = flow.ties.classes(columns)[flow.ties.free(columns)]
    return layer is flow.layers[0] or len(np.unique(channels)) < len(channels)
