"""Find the units that zeros in the weights have made idle."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor
from torch.fx import Node

from bayesnas.graph.nodes import shape
from bayesnas.surgery.coupling import FIXED, Coupling
from bayesnas.surgery.units import Mask


def active_units(coupling: Coupling, exists: Mask, state: Mapping[str, Tensor]) -> Mask:
    """Those that depend on the input and that a weight other than zero reads."""
    active, previous = exists, None
    while previous is None or (active != previous).any():
        previous, active = active, active & _one_pass(coupling, exists, active, state)
        active &= active[coupling.parents]
    return active


def _one_pass(coupling: Coupling, exists: Mask, active: Mask, state: Mapping[str, Tensor]) -> Mask:
    read, written, has_writer = np.zeros((3, len(exists)), dtype=bool)
    silent = set()
    for layer in coupling.layers:
        if not exists[coupling.enclosing_branch(layer.node)]:
            continue
        rows, columns = coupling.units(coupling.flow.rows(layer)), coupling.columns(layer)
        rows, columns = rows[exists[rows]], columns[exists[columns]]
        links = np.outer(active[rows], active[columns])
        links &= active[coupling.enclosing_branch(layer.node)]
        if (weight := state.get(str(layer.weight.target))) is not None:
            nonzero = (weight != 0).movedim(layer.weight_in_axis, 1)
            links &= nonzero.reshape(*links.shape, -1).any(2).cpu().numpy()
        used = columns[links.any(0)]
        read[used] = read[coupling.parents[used]] = True
        written[rows[links.any(1)]] = has_writer[rows] = True
        if not links.any() and not layer.recurs:
            silent.add(layer.node)
    result = read & (written | ~has_writer)
    varying = _depend_on_input(coupling, silent)
    for unit, branch in coupling.branches.items():
        result[unit] = branch.end in varying
    result[FIXED] = True
    return result


def _depend_on_input(coupling: Coupling, silent: set[Node]) -> set[Node]:
    varying = set(coupling.graph.find_nodes(op="placeholder"))
    for node in coupling.graph.nodes:
        if node not in silent and shape(node) is not None and varying & {*node.all_input_nodes}:
            varying.add(node)
    return varying
