"""Find the residual branches, and the modules that a constant replaces when one is removed."""

import inspect
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.fx import Node

from bayesnas.graph.nodes import (
    argument,
    arguments,
    depending_on_inputs,
    op_name,
    reachable,
    shape,
)
from bayesnas.graph.record import ModuleCall
from bayesnas.operators.channels.flow import Flow, Layer
from bayesnas.surgery.mapping import ModelMap


@dataclass(frozen=True)
class ResidualBranch:
    """`join` adds `end` to a shortcut. `body` is every node, `end` too, that only `end` needs.

    `calls` are the modules that would go; there are none if the branch is not made of whole ones.
    The last one's mean output, along `channel_axis`, is what a removed branch still gives.
    """

    join: Node
    end: Node
    body: frozenset[Node]
    calls: list[ModuleCall] = field(default_factory=list)
    channel_axis: int | None = None
    full_size: bool = False  # whether the constants take their inputs' size, or broadcast

    @property
    def path(self) -> str:
        return self.calls[-1].path

    @property
    def result(self) -> Node:
        assert self.calls[-1].result is not None
        return self.calls[-1].result

    def holds(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{call.path}.") for call in self.calls)

    def constants(self, channels: int) -> dict[str, dict[str, Any]]:
        """The arguments of each module's `Constant`."""
        found = {}
        for call in self.calls:
            sizes, given = shape(call.result), shape(call.source)
            axis = self.channel_axis if call is self.calls[-1] else None
            same = [i for i in range(len(sizes)) if self.full_size and sizes[i] == given[i]]
            found[call.path] = {
                "shape": [channels if i == axis else 1 for i in range(len(sizes))],
                "follows": [i for i in same if i != axis],
                "results": None if call.returned is Tensor else call.returned,
            }
        return found


def find_branches(mapped: ModelMap, flow: Flow, layers: list[Layer]) -> list[ResidualBranch]:
    """Each sum's operand with more layers of its own, or the one from a module that says it is
    `bayesnas_removable`. Inner branches precede those around them.
    """
    graph = mapped.inference.graph
    varying, modules = depending_on_inputs(graph), _Modules(mapped)
    ends = [node for node in graph.nodes if not node.users or node.op == "placeholder"]
    has_weights = {layer.node for layer in layers if not layer.recurs}
    marked = {p for p, m in mapped.model.named_modules() if getattr(m, "bayesnas_removable", False)}
    declared = {call.result for call in mapped.inference.calls if call.path in marked}

    def body(end: Node) -> frozenset[Node]:
        if len(end.users) > 1:
            return frozenset()
        others = reachable(ends, lambda node: (x for x in node.all_input_nodes if x is not end))
        return frozenset(set(graph.nodes) - others)

    branches = []
    for join in graph.nodes:
        if op_name(join) != "add" or join.kwargs or len(join.all_input_nodes) != 2:
            continue
        operands = arguments(join)
        if not all(shape(operand) == shape(join) and operand in varying for operand in operands):
            continue
        bodies = [body(operand) for operand in operands]
        pairs = zip(operands, bodies, strict=True)
        depths = [(operand in declared, len(nodes & has_weights)) for operand, nodes in pairs]
        if depths[0] != depths[1]:
            side = depths.index(max(depths))
            inside = [layer for layer in layers if layer.node in bodies[side]]
            branch = ResidualBranch(join, operands[side], bodies[side])
            branches.append(_with_modules(branch, modules.within(bodies[side]), flow, inside))
    return branches


def _with_modules(
    branch: ResidualBranch, calls: list[ModuleCall], flow: Flow, inside: list[Layer]
) -> ResidualBranch:
    work = [node for node in branch.body if node.meta.get("macs")]
    if not calls or not all(set(node.meta["calls"]) & set(calls) for node in work):
        return branch
    axis = _channel_axis(flow, inside[-1], calls[-1])
    full_size = all(len(shape(x.source)) == len(shape(x.result)) for x in calls) and all(
        _keeps_size(layer) for layer in inside
    )
    # `out += shortcut` needs a tensor of the full size, which only such layers let us know.
    if not full_size and branch.join.meta.get("in_place") and branch.join.args[0] is branch.end:
        return branch
    return ResidualBranch(branch.join, branch.end, branch.body, calls, axis, full_size)


def _keeps_size(layer: Layer) -> bool:
    if not op_name(layer.node).startswith("conv"):
        return True
    unstrided = max(argument(layer.node, "stride")) == 1
    return unstrided and shape(layer.node)[2:] == shape(layer.source)[2:]


def _channel_axis(flow: Flow, last: Layer, call: ModuleCall) -> int | None:
    """The axis of the call's result that the last layer's outputs run along."""
    outputs = flow.ties.classes(flow.outputs(last))
    for axis, ids in enumerate(flow.axes[call.result]):  # type: ignore[index]
        if len(ids) > 1 and np.isin(flow.ties.classes(ids), outputs).any():
            return axis
    return None


class _Modules:
    def __init__(self, mapped: ModelMap) -> None:
        self._model, self._nodes = mapped.model, defaultdict(set)
        for node in mapped.inference.graph.nodes:
            for call in node.meta.get("calls", ()):
                self._nodes[call].add(node)
        times = [Counter(x.path for x in r.calls) for r in (mapped.inference, mapped.training)]
        self._calls = [x for x in mapped.inference.calls if max(t[x.path] for t in times) == 1]

    def within(self, body: frozenset[Node]) -> list[ModuleCall]:
        """The outermost ones with tensors that compute nothing outside `body`, in order."""
        found: list[ModuleCall] = []
        for call in self._calls:
            nested = found and call.path.startswith(found[-1].path + ".")
            inside = not nested and call.result in body and self._nodes[call] <= body
            if inside and call.source and call.returned and _replaceable(self._model, call.path):
                found.append(call)
        return found


def _replaceable(model: nn.Module, path: str) -> bool:
    module = model.get_submodule(path)
    # `generate()` counts the tokens so far from what attention has put in its cache.
    names = inspect.signature(module.forward).parameters
    caches = any("cache" in name or "past" in name for name in names)
    return bool([*module.parameters(), *module.buffers()]) and not caches
