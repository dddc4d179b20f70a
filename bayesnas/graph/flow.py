"""What the coupling rules read and write while they walk a graph."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from bayesnas.graph.nodes import arguments, describe, shape
from bayesnas.graph.ties import Ids, Ties

Axes = list[Ids]
"""The ids of each axis of one tensor."""

Count = Callable[[Ids], int]
"""How many of the given positions a cut keeps."""

Rule = Callable[["Flow", Node], Any]
RULES: dict[str, Rule] = {}


class NoRule(Exception):
    """This use of an operator is beyond its rule, so all that it touches stays whole."""


def rule(*operators: str) -> Callable[[Rule], Rule]:
    """Register a function that ties an operator's inputs and returns its output's axes."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


@dataclass(frozen=True)
class Layer:
    """A convolution or linear layer: the only place where one channel affects another."""

    node: Node
    data_axis: int
    weight_in_axis: int

    @property
    def source(self) -> Node:
        return arguments(self.node)[0]

    @property
    def weight(self) -> Node:
        return arguments(self.node)[1]

    @property
    def name(self) -> str:
        if self.weight.op == "get_attr":
            # Both weights of a recurrent pass go by one name, such as `lstm.l0_reverse`.
            return re.sub(r"\.weight$|weight_[ih]h_(?=l\d)", "", str(self.weight.target))
        return self.node.meta["module"] or self.node.name

    @property
    def operator(self) -> Any:
        return self.node.target

    def operands(self, args: tuple[Any, ...], result: Any) -> tuple[Any, ...]:
        """The arguments of `operator` in one call of the node."""
        return args


class Recurrence(Layer):
    """A pass of a recurrent layer: a linear layer that reads the pass's own last output."""

    @property
    def operator(self) -> Any:
        return torch.ops.aten.linear.default

    def operands(self, args: tuple[Any, ...], result: Any) -> tuple[Any, ...]:
        _, weight, bias, first, *_ = args
        start = first[0] if first else torch.zeros_like(result[0][0])
        return torch.cat([start[None], result[0][:-1]]), weight, bias


@dataclass
class Flow:
    cut_layer_norms: bool
    ties: Ties = field(default_factory=Ties)
    axes: dict[Node, Any] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    layer_norms: list[Node] = field(default_factory=list)
    resizers: dict[Node, Callable[[Node, Count], None]] = field(default_factory=dict)
    """Each writes the sizes after a cut into the arguments of a copy of its node."""

    def inputs(self, node: Node) -> list[Any]:
        """The axes of each positional argument; None for those that are not tensors."""
        return [self.axes[a] if isinstance(a, Node) else None for a in node.args]

    def fresh(self, sizes: Any) -> Any:
        """New axes for a shape, or for a list of shapes."""
        if isinstance(sizes, list):
            return [self.fresh(item) for item in sizes]
        return None if sizes is None else [self.ties.new(size) for size in sizes]

    def outputs(self, layer: Layer) -> Ids:
        return self.result(layer)[layer.data_axis]

    def result(self, layer: Layer) -> Axes:
        axes = self.axes[layer.node]
        return axes[0] if isinstance(layer, Recurrence) else axes

    def rows(self, layer: Layer) -> Ids:
        """What each row of the layer's weight writes. A recurrent unit may have several."""
        return self.axes[layer.weight][0] if isinstance(layer, Recurrence) else self.outputs(layer)

    def columns(self, layer: Layer) -> Ids:
        """The axis of the layer's weight that it sums over."""
        return self.axes[layer.weight][layer.weight_in_axis]

    def broadcast(self, operands: Iterable[Axes], sizes: tuple[int, ...]) -> Axes:
        """Tie the axes that line up from the right, and return them as a tensor of `sizes`."""
        result: dict[int, Ids] = {}
        for axes in operands:
            for position, ids in enumerate(axes, len(sizes) - len(axes)):
                if len(ids) != sizes[position]:
                    if len(ids) != 1:
                        raise NoRule
                elif result.setdefault(position, ids) is not ids:
                    self.ties.tie(result[position], ids)
        return [result[i] if i in result else self.ties.new(n) for i, n in enumerate(sizes)]

    def mix(self, node: Node, axes: Iterable[int], why: str = "mixed by") -> Axes:
        """For an operator that works along `axes` of its first input and passes the rest on."""
        source = self.inputs(node)[0]
        mixed = sorted({axis % len(source) for axis in axes}) if source else []
        result, fixed = list(source), [source[axis] for axis in mixed]
        if len(shape(node)) == len(source):
            for axis in mixed:
                result[axis] = self.ties.new(shape(node)[axis])
                fixed.append(result[axis])
        else:
            result = [ids for axis, ids in enumerate(source) if axis not in mixed]
        self.ties.fix(fixed, f"{why} {describe(node)}")
        return result
