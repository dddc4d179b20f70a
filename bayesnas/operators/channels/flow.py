"""What the channel rules read and write while they walk a graph."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node

from bayesnas.graph.nodes import describe, is_state, shape
from bayesnas.graph.recurrent_steps import recur
from bayesnas.operators.channels.positions import Ids, Ties

Axes = list[Ids]
"""The ids of each axis of one tensor."""

ChannelRule = Callable[["Flow", Node], Any]
"""Ties an operator's inputs, and returns its result's axes."""


class NoRule(Exception):
    """This use of an operator is beyond its rule, so all that it touches stays whole."""


@dataclass(frozen=True)
class Layer:
    """A product with a weight: the only place where one channel affects another.

    A pass of a recurrent layer is one too, which reads its own last output.
    """

    node: Node
    source: Node
    weight: Node
    bias: Node | None
    data_axis: int  # of the channels in `source`
    out_axis: int  # of the channels in the result
    weight_in_axis: int

    @property
    def name(self) -> str:
        if is_state(self.weight):
            # Both weights of a recurrent pass go by one name, such as `lstm.l0_reverse`.
            return re.sub(r"\.weight$|weight_[ih]h_(?=l\d)", "", str(self.weight.target))
        return self.node.meta["module"] or self.node.name

    @property
    def recurs(self) -> bool:
        return self.node.target is recur


@dataclass
class Flow:
    ties: Ties = field(default_factory=Ties)
    axes: dict[Node, Any] = field(default_factory=dict)
    tensors: dict[Node, Tensor] = field(default_factory=dict)  # the values of the model's own
    layers: list[Layer] = field(default_factory=list)
    sized: list[tuple[Node, Axes]] = field(default_factory=list)
    """Operators that are told the lengths of these axes, in this order."""
    balanced: dict[Any, Axes] = field(default_factory=dict)
    """Axes that must stay as long as each other, though any of their positions may go."""

    def inputs(self, node: Node) -> list[Any]:
        """The axes of each positional argument; None for those that are not tensors."""
        return [self.axes[a] if isinstance(a, Node) else None for a in node.args]

    def fresh(self, sizes: Any) -> Any:
        """New axes for a shape, or for a list of shapes."""
        if isinstance(sizes, list):
            return [self.fresh(item) for item in sizes]
        return None if sizes is None else [self.ties.new(size) for size in sizes]

    def outputs(self, layer: Layer) -> Ids:
        return self.result(layer)[layer.out_axis]

    def result(self, layer: Layer) -> Axes:
        axes = self.axes[layer.node]
        return axes[0] if layer.recurs else axes

    def rows(self, layer: Layer) -> Ids:
        """What each row of the layer's weight writes. A recurrent unit may have several."""
        return self.axes[layer.weight][0] if layer.recurs else self.outputs(layer)

    def columns(self, layer: Layer) -> Ids:
        """The axis of the layer's weight that it sums over."""
        return self.axes[layer.weight][layer.weight_in_axis]

    def broadcast(self, operands: Iterable[Axes], sizes: tuple[int, ...]) -> Axes:
        """Tie the axes that line up from the right, and return them as a tensor of `sizes`."""
        result: dict[int, Ids] = {}
        for axes in operands:
            if len(axes) > len(sizes):
                raise NoRule
            for position, ids in enumerate(axes, len(sizes) - len(axes)):
                if len(ids) != sizes[position]:
                    if len(ids) != 1:
                        raise NoRule
                elif result.setdefault(position, ids) is not ids:
                    self.ties.tie(result[position], ids)
        return [result[i] if i in result else self.ties.new(n) for i, n in enumerate(sizes)]

    def mix(self, node: Node, axes: Iterable[int], why: str = "mixed by") -> Any:
        """For an operator that works along `axes` of its first input and passes the rest on."""
        source, several = self.inputs(node)[0], isinstance(shape(node), list)
        sizes = shape(node)[0] if several else shape(node)
        mixed = sorted({axis % len(source) for axis in axes}) if source else []
        result, fixed = list(source), [source[axis] for axis in mixed]
        if len(sizes) == len(source):
            for axis in mixed:
                result[axis] = self.ties.new(sizes[axis])
                fixed.append(result[axis])
        else:
            result = [ids for axis, ids in enumerate(source) if axis not in mixed]
        self.ties.fix(fixed, f"{why} {describe(node)}")
        return [result] * len(shape(node)) if several else result
