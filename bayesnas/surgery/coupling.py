"""Derive from a model's map the units that can be removed, and the positions that each one owns.

Every position along every axis of every tensor gets an id. Each operator's rule ties the ids that
must go together and fixes those that it cannot lose. A free class that a layer reads is a unit.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch.fx import Node
from torch.utils import _pytree as pytree

from bayesnas.graph.nodes import describe, is_private_state, is_state, op_name, shape
from bayesnas.operators.channels.flow import Axes, ChannelRule, Flow, Layer, NoRule
from bayesnas.operators.channels.moving import is_selection
from bayesnas.operators.channels.positions import Ids
from bayesnas.operators.table import Declined, operator_of
from bayesnas.surgery.branches import find_branches
from bayesnas.surgery.mapping import ModelMap

FIXED = -1
"""The unit of positions that always stay. Per-unit arrays get a last entry for it to index."""

Overrides = Mapping[str, ChannelRule | Declined]


class Coupling:
    """Units are numbered channels (or heads, or groups) first, then features, then branches.

    Channels follow the order of the model's parameters, which checkpoints rely on.
    """

    def __init__(self, mapped: ModelMap, overrides: Overrides | None = None) -> None:
        """`overrides` replace the table's channel rules, by operator."""
        self.graph = graph = mapped.inference.graph
        self.flow = flow = Flow(tensors=mapped.inference.tensors | mapped.training.tensors)
        self.state: dict[str, Axes] = {}
        """The axes of each of the model's tensors."""
        for node in (*graph.nodes, *mapped.training.graph.nodes):
            flow.axes[node] = self._axes_of(node, overrides or {})
        self.layers = [layer for layer in flow.layers if layer.node.graph is graph]
        """Those that run in eval mode. `flow.layers` has those of training too."""
        _fix_shared_weights(flow)
        flow.ties.settle()
        _fix_unremovable(flow, self.layers)
        self.selectors = [x for x in self.layers if _reads_features(flow, x, self.layers[0])]
        """The linear layers whose input features can go one by one."""
        for layer in self.selectors:
            flow.axes[layer.weight][1] = flow.ties.new(len(flow.columns(layer)))

        ids = np.arange(flow.ties.size)
        free = flow.ties.free(ids)
        classes, numbers = np.unique(flow.ties.classes(ids[free]), return_inverse=True)
        self._units = np.full(len(ids), FIXED)
        self._units[free] = numbers
        self.branches = dict(enumerate(find_branches(mapped, flow, self.layers), len(classes)))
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

    def outputs(self, layer: Layer) -> Ids:
        return self.units(self.flow.outputs(layer))

    def enclosing_branch(self, node: Node) -> int:
        return self._enclosing.get(node, FIXED)

    def removing_branch(self, name: str) -> int:
        """The innermost branch whose removal takes this tensor or module with it."""
        holders = (unit for unit, branch in self.branches.items() if branch.holds(name))
        return next(holders, FIXED)

    def lineages(self) -> Ids:
        """`[depth, count + 1]`: each unit, its parent, and so on. It exists if all are kept."""
        rows = [np.append(np.arange(self.count), FIXED)]
        while (self.parents[rows[-1]] != FIXED).any():
            rows.append(self.parents[rows[-1]])
        return np.stack(rows)

    def _axes_of(self, node: Node, overrides: Overrides) -> Any:
        flow = self.flow
        if is_state(node):
            axes = self.state.setdefault(str(node.target), flow.fresh(shape(node)))
            if tuple(map(len, axes)) == shape(node):
                return axes
        rule = overrides.get(op_name(node), operator_of(node).channels)
        if not isinstance(rule, Declined):
            with suppress(NoRule):
                return rule(flow, node)
        result = flow.fresh(shape(node))
        touched = pytree.tree_leaves([result, *(flow.axes[n] for n in node.all_input_nodes)])
        reason = {
            "placeholder": "tied to the model's input",
            "get_attr": "tied to a tensor that no module holds",
            "output": "the model's output",
        }.get(node.op, f"no rule for {describe(node)}")
        if isinstance(rule, Declined) and rule.why:
            reason = f"{describe(node)} {rule.why}"
        flow.ties.fix([ids for ids in touched if ids is not None], reason)
        return result


def _fix_shared_weights(flow: Flow) -> None:
    """Gates fold into a weight, so it must be stored, and mean the same to all who read it."""
    readers = defaultdict(list)
    for layer in flow.layers:
        readers[layer.weight].append(layer)
    for weight, layers in readers.items():
        users = {user for user in weight.users if operator_of(user).reads_values}
        roles = {(op_name(layer.node), layer.weight_in_axis) for layer in layers}
        if not is_state(weight) or len(roles) > 1 or users != {layer.node for layer in layers}:
            how = "shares" if is_state(weight) else "computes"
            flow.ties.fix([flow.columns(x) for x in layers], f"{layers[0].name} {how} its weight")


def _fix_unremovable(flow: Flow, layers: list[Layer]) -> None:
    """Fix the classes that fill an axis alone, and those that no gate would reach."""
    ties = flow.ties
    every_axis = pytree.tree_leaves(list(flow.axes.values()))
    classes = ties.classes(np.arange(ties.size))
    for ids in {id(ids): ids for ids in every_axis if ids is not None and len(ids)}.values():
        if classes[ids[0]] == classes[ids[-1]] and np.ptp(classes[ids]) == 0:
            ties.fix([ids], "its channels can only go all at once")
    read = np.zeros(ties.size, dtype=bool)
    for layer in layers:
        read[classes[flow.columns(layer)]] = True
    ties.fix([np.flatnonzero(~read[classes])], "no convolution or linear layer reads it")


def _reads_features(flow: Flow, layer: Layer, first: Layer) -> bool:
    """Whether a linear layer reads a flattened feature map, or the model's input."""
    sizes = shape(layer.source)
    if len(sizes) != 2 or sizes[0] != 1 or sizes[1] == 1 or op_name(layer.node) != "linear":
        return False
    columns = flow.columns(layer)
    channels = flow.ties.classes(columns)[flow.ties.free(columns)]
    flattened = len(np.unique(channels)) < len(channels) or is_selection(layer.source)
    return is_private_state(layer.weight) and (layer is first or flattened)
