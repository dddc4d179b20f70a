"""Move gate values into the weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from bayesnas.graph.coupling import FIXED, Coupling
from bayesnas.graph.gating import along
from bayesnas.graph.modes import drop_path
from bayesnas.graph.nodes import LAYERS, RESHAPES, arguments, is_private_state, op_name
from bayesnas.graph.rewrite import offset_name, scale_name
from bayesnas.graph.units import Mask

_COMMUTE_WITH_SCALING = RESHAPES | {"permute", "transpose", "contiguous", "clone", "dropout"}
_COMMUTE_WITH_SCALING |= {"slice", "roll"}
_AFFINE_ARGUMENTS = dict.fromkeys([*LAYERS, "batch_norm", "instance_norm"], (1, 2))
_AFFINE_ARGUMENTS |= dict.fromkeys(["layer_norm", "group_norm"], (2, 3))


def column_gates(coupling: Coupling, columns: np.ndarray, gates: Tensor) -> Tensor:
    """The factor on each of a weight's columns: its unit's gate, times its channel's."""
    gates = torch.cat([gates, gates.new_ones(1)])
    return gates[columns] * gates[coupling.parents[columns]]


@torch.no_grad()
def fold(coupling: Coupling, exists: Mask, state: dict[str, Tensor], gates: Tensor) -> None:
    """Scale `state` in place. A branch that ends in no affine map gets a buffer for its gate."""
    for layer in {layer.weight: layer for layer in coupling.flow.layers}.values():
        columns = coupling.columns(layer)
        if (columns != FIXED).any() and (weight := state.get(str(layer.weight.target))) is not None:
            factors = column_gates(coupling, columns[exists[columns]], gates)
            weight.mul_(along(factors, weight, layer.weight_in_axis))
    for unit, branch in coupling.branches.items():
        if not exists[unit] or gates[unit] == 1:
            continue
        names = _linear_in(branch.end)
        if not names:
            names = [scale_name(branch.end)]
            state.setdefault(names[0], gates.new_ones(()))
        for name in state.keys() & names:
            state[name].mul_(gates[unit])


def _linear_in(node: Any) -> list[str]:
    """Tensors that scale `node`, and nothing else, when all are scaled. Empty if there are none."""
    if not isinstance(node, Node) or len(node.users) > 1:
        return []
    if is_private_state(node):
        return [str(node.target)]
    name, args = op_name(node), arguments(node)
    if name in _COMMUTE_WITH_SCALING or node.target is drop_path:
        return _linear_in(args[0])
    if name == "mul" and args[0] is not args[1]:
        return _linear_in(args[1]) or _linear_in(args[0])
    if name in _AFFINE_ARGUMENTS:
        weight, bias = (args[position] for position in _AFFINE_ARGUMENTS[name])
        if is_private_state(weight) and (bias is None or is_private_state(bias)):
            return [offset_name(node), *(str(n.target) for n in (weight, bias) if n)]
    return []
