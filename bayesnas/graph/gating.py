"""The gated form of a network.

A unit's gate multiplies it wherever a layer reads it, so after every norm and activation. Nothing
else lets one channel affect another: a zero gate therefore equals the cut, whatever the activation
makes of zero, and any gate folds exactly into the weights that read the unit.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Node

from bayesnas.graph.capture import evaluating
from bayesnas.graph.coupling import FIXED, Coupling
from bayesnas.graph.flow import Recurrence
from bayesnas.graph.network import Network, Program
from bayesnas.graph.nodes import Observer, arguments, call_before
from bayesnas.graph.pools import guard_padded_pools
from bayesnas.graph.recurrent import fused
from bayesnas.graph.rewrite import Rewritten
from bayesnas.graph.samples import sample_layout, spread
from bayesnas.graph.ties import Ids
from bayesnas.graph.units import Mask


class Gated(nn.Module):
    """`network` with its units multiplied by `gates()`, a tensor `[1 or batch, units]`."""

    gate_index: Tensor
    parent_index: Tensor | None

    def __init__(
        self,
        network: Network,
        gates: nn.Module,
        coupling: Coupling,
        exists: Mask,
        rewritten: Rewritten,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.network, self.gates, self.training = network, gates, network.training
        self.unit_count = coupling.count
        sites = _insert_gates(coupling, exists, rewritten)
        if device.type == "cuda":
            guard_padded_pools(rewritten.graph)
        self.program = Program(fused(rewritten.graph))
        self.site_sizes = [len(units) for units in sites]
        units = np.concatenate([np.empty(0, dtype=np.int64), *sites])
        # A feature is gated by its channel too. A branch's gate is already around all within it.
        parents = np.where(np.isin(units, list(coupling.branches)), FIXED, coupling.parents[units])
        for name, index in ("gate_index", units), ("parent_index", parents):
            tensor = torch.from_numpy(index % (coupling.count + 1)).to(device)
            needed = index is units or (index != FIXED).any()
            self.register_buffer(name, tensor if needed else None, persistent=False)

    def site_values(self) -> tuple[Tensor, ...]:
        """The gate values that each gated operator needs."""
        gates = self.gates()
        if gates.dim() != 2 or gates.shape[1] != self.unit_count:
            raise ValueError(f"gates must be [1 or batch, {self.unit_count}], not {gates.shape}")
        gates = nn.functional.pad(gates, (0, 1), value=1)
        values = gates.index_select(1, self.gate_index)
        if self.parent_index is not None:
            values = values * gates.index_select(1, self.parent_index)
        return values.split(self.site_sizes, dim=1) if self.site_sizes else ()

    def forward(self, inputs: Tensor) -> Any:
        return self.program(self.network, inputs, self.site_values())

    @torch.no_grad()
    def observe(self, rewritten: Rewritten, inputs: Tensor, visit: Callable[..., None]) -> None:
        """Show `visit` each node of the graph that this was made from, in eval mode."""
        with evaluating(self), torch.autocast(inputs.device.type, enabled=False):
            Observer(self.network, rewritten.graph, visit).run(inputs.clone(), self.site_values())


class FixedGates(nn.Module):
    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = values

    def forward(self) -> Tensor:
        return self.values[None]


def along(values: Tensor, tensor: Tensor, axis: int) -> Tensor:
    """Shape `values` to broadcast along one axis of `tensor`."""
    return values.reshape(-1, *(1,) * (tensor.dim() - axis - 1)).to(tensor)


def gate_input(x: Tensor, gates: Tensor, layout: tuple[int, int], axis: int) -> Tensor:
    if gates.shape[0] == 1:
        return x
    if (groups := x.shape[axis] // gates.shape[1]) > 1:
        gates = gates.repeat(1, groups)
    return x * spread(gates, x, layout, axis)


def gate_weight(weight: Tensor, gates: Tensor, axis: int) -> Tensor:
    """Gates that the whole batch shares go on the weight, which is far smaller than the input."""
    return weight * along(gates, weight, axis) if gates.shape[0] == 1 else weight


def gate_branch(x: Tensor, gate: Tensor, layout: tuple[int, int]) -> Tensor:
    return x * spread(gate, x, layout, layout[0])


def masked_layer_norm(
    x: Tensor, gates: Tensor, layout: tuple[int, int], weight: Any, bias: Any, eps: float
) -> Tensor:
    """Layer norm with the statistics of those channels alone whose gates are not zero."""
    share = spread(gates != 0, x, layout, x.dim() - 1)
    share = share / share.sum(-1, keepdim=True).clamp(min=1)
    x = x - (x * share).sum(-1, keepdim=True)
    x = x * torch.rsqrt((x * x * share).sum(-1, keepdim=True) + eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _insert_gates(coupling: Coupling, exists: Mask, rewritten: Rewritten) -> list[Ids]:
    """Give the graph a second input, a tensor for each site. Return the units of each site."""
    graph, copies = rewritten.graph, rewritten.copies
    with graph.inserting_after(next(iter(graph.nodes))):
        all_values = graph.placeholder("site_values")
    sites: list[Ids] = []

    def values(node: Node, units: Ids) -> Node:
        sites.append(units[exists[units]])
        return call_before(node, operator.getitem, all_values, len(sites) - 1)

    def layout(node: Node) -> tuple[int, ...]:
        return tuple(sample_layout(node) or ())

    for layer in coupling.flow.layers:
        units = coupling.columns(layer)
        if (copy := copies.get(layer.node)) and (units != FIXED).any():
            gates, (x, weight, *rest) = values(copy, units), arguments(copy)
            if isinstance(layer, Recurrence):
                rest.append((gates, layout(layer.source)))
            else:
                x = call_before(copy, gate_input, x, gates, layout(layer.source), layer.data_axis)
            weight = call_before(copy, gate_weight, weight, gates, layer.weight_in_axis)
            copy.args = (x, weight, *rest)
    for node in coupling.flow.layer_norms:
        units = coupling.units(coupling.flow.axes[node][-1])
        if (copy := copies.get(node)) and (units != FIXED).any():
            x, _, *affine_and_eps, _ = arguments(copy)
            copy.args = (x, values(copy, units), layout(arguments(node)[0]), *affine_and_eps)
            copy.target = masked_layer_norm
    for unit, branch in coupling.branches.items():
        if copy := copies.get(branch.join):
            side = branch.join.args.index(branch.end)
            operands = (copy.args[side], values(copy, np.array([unit])), layout(branch.end))
            copy.update_arg(side, call_before(copy, gate_branch, *operands))
    return sites
