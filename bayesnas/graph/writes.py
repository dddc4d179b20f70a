"""Keep a recorded graph free of in-place operators.

A write gives its tensor a new node. If that tensor is a view, its base gets one too, and the base's
other views are taken again when they are next read.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node

from bayesnas.graph.nodes import RESHAPES, op_name, shape

Emit = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], Node]
"""Adds a node from its operator, arguments, keywords and a value of its shape."""


@dataclass
class Value:
    """The node that now holds one tensor's contents."""

    node: Node
    base: "Value | None" = None
    view: Node | None = None  # the call that made it from `base`
    item: int | None = None  # which of that call's results it is
    writes: int = 0  # to its memory, as of `node`

    @property
    def owner(self) -> "Value":
        return self if self.base is None else self.base.owner

    def read(self, emit: Emit) -> Node:
        if self.base is not None and self.view is not None and self.writes != self.owner.writes:
            view, like = self.view, self.node.meta["val"]
            args = (self.base.read(emit), *view.args[1:])
            self.node = emit(view.target, args, dict(view.kwargs), view.meta["val"])
            if self.item is not None:
                self.node = emit(operator.getitem, (self.node, self.item), {}, like)
            self.writes = self.owner.writes
        return self.node

    def write(self, node: Node, emit: Emit) -> None:
        if self.base is None or self.view is None:
            self.node, self.writes = node, self.writes + 1
            return
        base, view = self.base.read(emit), self.view
        if op_name(view) in RESHAPES:
            target, args = torch.ops.aten.reshape.default, (node, list(shape(base)))
        else:
            how = (view.target, view.args[1:], dict(view.kwargs), self.item)
            target, args = overwritten, (base, self.read(emit), node, *how)  # type: ignore[assignment]
        self.base.write(emit(target, args, {}, base.meta["val"]), emit)
        self.node, self.writes = node, self.owner.writes


def overwritten(
    base: Tensor, old: Tensor, new: Tensor, view: Any, args: Any, kwargs: Any, item: int | None
) -> Tensor:
    """A copy of `base` in which the view that was `old` is `new`."""
    part = view(base := base.clone(), *args, **kwargs)
    (part if item is None else part[item]).copy_(new)
    return base


def pure_form(function: OpOverload) -> OpOverload | None:
    """`relu` for `relu_`."""
    name, overload = function._opname, function._overloadname
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
    if name == "bernoulli_":
        return (
            torch.ops.aten.bernoulli.p if overload == "float" else torch.ops.aten.bernoulli.Tensor
        )
    found = getattr(packet, overload, None) or getattr(packet, "default", None)
    return None if found is None or found._schema.is_mutable else found


def written_elsewhere(*tensors: Any) -> Tensor:
    """Stands for what an operator without a pure form, such as one with `out=`, wrote."""
    raise NotImplementedError("an operator that writes into its arguments cannot be replayed")
