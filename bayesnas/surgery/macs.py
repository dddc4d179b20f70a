"""The multiply-accumulates of one recorded operator, as `count_macs` would count them."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from bayesnas.graph.cost import counting_macs
from bayesnas.graph.nodes import arguments, shape
from bayesnas.graph.recurrent_steps import recur


def node_macs(node: Node) -> int:
    if node.op != "call_function":
        return 0
    if node.target is recur:  # without a loop over its steps
        driven, weight = arguments(node)[:2]
        return driven.meta["val"].numel() * shape(weight)[1]
    given = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    return _count(_Call(node.target, given))


class _Call:
    """Equal to any call of the same operator on the same shapes."""

    def __init__(self, operator: Any, given: Any) -> None:
        self.operator, self.given, self._key = operator, given, (operator, repr(given))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: Any) -> bool:
        return self._key == other._key


@lru_cache(maxsize=1024)
def _count(call: _Call) -> int:
    args, kwargs = call.given
    # Operators that need values, such as `nonzero`, fail without any. None of them multiplies.
    with counting_macs() as counter, suppress(RuntimeError, TypeError), torch.device("meta"):
        call.operator(*args, **kwargs)
    return counter.macs
