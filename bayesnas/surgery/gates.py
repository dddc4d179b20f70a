"""The user's module with a gate on each unit.

A unit's gate multiplies it wherever a layer reads it, so after every norm and activation. Nothing
else lets one channel affect another: a zero gate therefore equals the cut, whatever the activation
makes of zero, and any gate folds exactly into the weights that read the unit.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bayesnas.devices import sent
from bayesnas.graph.recurrent_steps import recur
from bayesnas.modules import named_tensors
from bayesnas.operators.intercept import Intercepting, changing_outputs
from bayesnas.surgery.coupling import Coupling
from bayesnas.surgery.sites import SampleLayout, Sites, along, spread


class Gating:
    """Runs `model` under gates, `[1 or batch, units]`. It holds until the next cut."""

    def __init__(self, model: nn.Module, coupling: Coupling, sites: Sites) -> None:
        self.model, self._sites, self._count = model, sites, coupling.count
        tensors = named_tensors(model)
        self._weights = {name: tensors[name] for name in sites.layers}
        self._paths = {unit: coupling.branches[unit].path for unit in sites.branches}
        every = list(model.named_parameters(remove_duplicate=False))
        self._has_ties = len(every) > len({id(parameter) for _, parameter in every})
        units = np.concatenate([np.empty(0, int), *(x.units for x in sites.layers.values())])
        self._sizes = [len(site.units) for site in sites.layers.values()]
        # A feature is gated by its channel too.
        indices = np.stack([units, coupling.parents[units]]) % (coupling.count + 1)
        self._index = sent(torch.from_numpy(indices), next(iter(tensors.values())).device)

    def columns(self, gates: Tensor) -> dict[str, Tensor]:
        """The factor on each weight's columns, for each sample."""
        if gates.dim() != 2 or gates.shape[1] != self._count:
            raise ValueError(f"gates must be [1 or batch, {self._count}], not {gates.shape}")
        gates = nn.functional.pad(gates, (0, 1), value=1)
        own, parents = (gates.index_select(1, index) for index in self._index)
        return dict(zip(self._weights, (own * parents).split(self._sizes, 1), strict=False))

    def __call__(self, gates: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        columns, layers = self.columns(gates), self._sites.layers
        branches: dict[str, Callable[[Tensor], Tensor]] = {
            self._paths[unit]: partial(_gated_branch, gates[:, unit, None], layout)
            for unit, layout in self._sites.branches.items()
        }
        with changing_outputs(self.model, branches):
            if len(gates) > 1:
                with Intercepting(self._weights, _SampleGates(self._sites, columns)):
                    return self.model(*args, **kwargs)
            # Gates that the whole batch shares go on the weights, which are smaller.
            weights = {
                name: weight * along(columns[name], weight, layers[name].layer.weight_in_axis)
                for name, weight in self._weights.items()
            }
            return torch.func.functional_call(
                self.model, weights, args, kwargs, tie_weights=self._has_ties
            )


def _gated_branch(gate: Tensor, layout: SampleLayout | None, x: Tensor) -> Tensor:
    return x * spread(gate, x, layout if len(gate) > 1 else None, None)


class _SampleGates:
    def __init__(self, sites: Sites, columns: Mapping[str, Tensor]) -> None:
        self._sites, self._columns = sites.layers, columns

    def product(self, name: str, x: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        site, gates = self._sites[name], self._columns[name]
        if (groups := x.shape[site.axis] // gates.shape[1]) > 1:
            gates = gates.repeat(1, groups)
        return run(x * spread(gates, x, site.layout, site.axis))

    def recur(self, name: str, driven: Tensor, *args: Any) -> list[Tensor]:
        gates = name and spread(self._columns[name], driven, self._sites[name].layout, 2)[0]
        return recur(driven, *args, gates=gates if name else None)  # type: ignore[arg-type, misc]
