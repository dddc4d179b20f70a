"""Keep the mean contribution of the units that are about to go."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx import Node

from bayesnas.graph.branches import Branch
from bayesnas.graph.coupling import Coupling
from bayesnas.graph.flow import Layer, Recurrence
from bayesnas.graph.gating import Gated, along
from bayesnas.graph.nodes import arguments, is_private_state, op_name
from bayesnas.graph.redundancy import Regression, can_refit
from bayesnas.graph.rewrite import Rewritten, offset_name
from bayesnas.graph.units import Mask


@torch.no_grad()
def carry_means(
    coupling: Coupling,
    gated: Gated,
    rewritten: Rewritten,
    inputs: Tensor,
    before: Mask,
    after: Mask,
    state: dict[str, Tensor],
    refit: bool,
) -> None:
    """Add to the biases in `state` what the leaving units give `gated`, on average over `inputs`.

    `rewritten` is the graph that `gated` runs, and its gates are shared by the batch.
    With `refit`, the weights first take over what the remaining units can explain.
    """
    copies = rewritten.copies
    layers = {copies[x.node]: x for x in coupling.flow.layers if x.node in copies}
    leaving = [b for unit, b in coupling.branches.items() if before[unit] and not after[unit]]
    branches = {copies[branch.join]: branch for branch in leaving}

    def visit(node: fx.Node, args: tuple[Any, ...], result: Tensor) -> None:
        if layer := layers.get(node):
            columns = coupling.columns(layer)
            lost = torch.from_numpy(~after[columns[before[columns]]])
            # Inside a recurrence there is no room for an offset.
            closed = isinstance(layer, Recurrence) and not is_private_state(layer.node.args[2])
            if closed or not lost.any():
                return
            args = layer.operands(args, result)
            weight = args[1]
            if refit and not lost.all() and can_refit(layer, args):
                left = Regression(layer, args).refitted(lost).to(weight)
                state[str(layer.weight.target)].copy_(left)
            else:
                left = weight * along(~lost, weight, layer.weight_in_axis)
            _add_to_bias(state, layer, _mean_through(layer, args, weight - left))
        elif branch := branches.get(node):
            output = args[branch.join.args.index(branch.end)]
            _add_offset(state, branch.join, _mean_keeping(output, _channel_axis(coupling, branch)))

    gated.observe(rewritten, inputs, visit)


def _mean_through(layer: Layer, args: tuple[Any, ...], weight: Tensor) -> Tensor:
    """The layer's mean output under `weight`. Being linear, it needs only the mean sample."""
    x, _, _, *options = args
    output = layer.operator(x.mean(0, keepdim=True), weight, None, *options)
    return _mean_keeping(output, layer.data_axis)


def _mean_keeping(x: Tensor, axis: int | None) -> Tensor:
    return x.mean([other for other in range(x.dim()) if other != axis], keepdim=True)


def _channel_axis(coupling: Coupling, branch: Branch) -> int | None:
    """The axis of the branch's result that its last layer's outputs run along."""
    flow = coupling.flow
    for layer in reversed(flow.layers):
        if layer.node in branch.body:
            outputs = flow.ties.classes(flow.outputs(layer))
            for axis, ids in enumerate(flow.axes[branch.join]):
                if len(ids) > 1 and np.isin(flow.ties.classes(ids), outputs).any():
                    return axis
    return None


def _add_to_bias(state: dict[str, Tensor], layer: Layer, mean: Tensor) -> None:
    bias, (reader, *other_readers) = arguments(layer.node)[2], layer.node.users
    feeds_norm = op_name(reader) == "batch_norm" and layer.data_axis == 1 and not other_readers
    if is_private_state(bias):
        state[bias.target] += mean.flatten()
    elif feeds_norm and is_private_state(running_mean := arguments(reader)[3]):
        state[running_mean.target] -= mean.flatten()
    else:
        _add_offset(state, layer.node, mean)


def _add_offset(state: dict[str, Tensor], node: Node, mean: Tensor) -> None:
    state[offset_name(node)] = state.get(offset_name(node), 0) + mean
