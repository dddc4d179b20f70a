"""MACs and parameters as functions of the units that are kept."""

from collections.abc import Iterable, Mapping
from math import prod

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Node

from bayesnas.graph.nodes import shape
from bayesnas.operators.channels.positions import Ids
from bayesnas.surgery.coupling import FIXED, Coupling

Term = tuple[int, int, list[Ids]]
"""A branch, a dense cost within it, and the axes to whose lengths that cost is proportional."""


class Cost:
    """A polynomial in `keep`: a sum over operators of products of their widths.

    For a boolean `keep` it is exactly the count of the cut network. Values between 0 and 1 give a
    differentiable relaxation. It is evaluated in float64 on the CPU.
    """

    def __init__(self, coupling: Coupling, terms: Iterable[Term]) -> None:
        # Width 0 is the constant 1, which pads short products.
        widths: dict[bytes, int] = {np.array([FIXED]).tobytes(): 0}
        entries = [np.array([[0], [FIXED], [1]])]
        coefficients, products = [0], [[0]]
        for branch, dense, axes in terms:
            factors = [units for ids in axes if ((units := coupling.units(ids)) != FIXED).any()]
            coefficients.append(dense // prod(map(len, factors)))
            factors.append(np.array([branch]))
            for units in factors:
                if units.tobytes() not in widths:
                    members, repeats = np.unique(units, return_counts=True)
                    entries.append(np.stack([np.full_like(members, len(widths)), members, repeats]))
                    widths[units.tobytes()] = len(widths)
            products.append([widths[units.tobytes()] for units in factors])
        longest = max(map(len, products))
        self._products = torch.tensor([p + [0] * (longest - len(p)) for p in products])
        self._coefficients = torch.tensor(coefficients, dtype=torch.float64)
        self._width, self._member, self._repeats = torch.from_numpy(np.concatenate(entries, axis=1))
        self._width_count = len(widths)
        self._lineages = torch.from_numpy(coupling.lineages())

    def __call__(self, keep: Tensor) -> Tensor:
        """The cost of keeping `keep`, `[units]`, as a scalar on the CPU."""
        exists = nn.functional.pad(keep.cpu().double(), (0, 1), value=1)[self._lineages].prod(0)
        shares = exists[self._member] * self._repeats
        widths = exists.new_zeros(self._width_count).index_add(0, self._width, shares)
        return widths[self._products].prod(1) @ self._coefficients

    def marginal(self, keep: Tensor) -> Tensor:
        """Each unit's derivative: what removing it saves, or restoring it costs.

        It is off by one weight's share where a layer both reads and writes the unit.
        """
        with torch.inference_mode(False), torch.enable_grad():
            point = keep.detach().cpu().double().clone().requires_grad_()
            return torch.autograd.grad(self(point), point)[0].float().to(keep.device)


def mac_cost(coupling: Coupling) -> Cost:
    return work_cost(coupling, {node: node.meta["macs"] for node in coupling.graph.nodes})


def work_cost(coupling: Coupling, dense: Mapping[Node, int]) -> Cost:
    """Each operator's work scales with the sizes of its result and of the axis that it sums."""
    flow = coupling.flow
    layers = {layer.node: layer for layer in coupling.layers}
    terms = []
    for node, work in dense.items():
        if work:
            axes = flow.axes[node] if isinstance(shape(node), tuple) else []
            if layer := layers.get(node):
                axes = [*flow.result(layer), flow.columns(layer)]
            terms.append((coupling.enclosing_branch(node), work, axes))
    return Cost(coupling, terms)


def parameter_cost(coupling: Coupling, model: nn.Module) -> Cost:
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    terms = [(coupling.removing_branch(name), n, coupling.state[name]) for name, n in sizes.items()]
    return Cost(coupling, terms)
