"""Make up for the units that a cut removes, from the moments of what each layer reads."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from bayesnas.graph.nodes import arguments, is_private_state, is_state, op_name, shape
from bayesnas.modules import named_tensors
from bayesnas.surgery.coupling import Coupling
from bayesnas.surgery.moments import Moments
from bayesnas.surgery.plan import Plan
from bayesnas.surgery.planning import module_of
from bayesnas.surgery.regression import Regression
from bayesnas.surgery.sites import LayerSite, Sites, along
from bayesnas.surgery.units import Mask


class Repair:
    """For the model whose `moments` these are, until it trains or is cut."""

    def __init__(
        self,
        model: nn.Module,
        coupling: Coupling,
        sites: Sites,
        moments: Moments,
        adds_biases: bool,
    ) -> None:
        self._model, self._coupling, self._sites, self.moments = model, coupling, sites, moments
        self._adds_biases = adds_biases

    def novelty(self, scores: Tensor) -> Tensor:
        """The share of each unit's effect that neither a constant nor better units can give.

        Of two equal channels, the one with the higher score gets all the credit. It is a mean over
        the unit's readers, and 1 where none can be refitted.
        """
        ranks, tensors = np.append(scores.cpu().numpy(), np.inf), named_tensors(self._model)
        sums, counts = np.zeros((2, len(ranks)))
        for name, site in self._sites.layers.items():
            if regression := self._regression(name, tensors[name]):
                order = np.argsort(-ranks[site.units], kind="stable")
                shares = regression.unexplained(torch.from_numpy(order)).cpu().numpy()
                # A feature speaks for its channel.
                for owners in site.units[order], self._coupling.parents[site.units[order]]:
                    np.add.at(sums, owners, shares)
                    np.add.at(counts, owners, 1)
        means = np.divide(sums, counts, np.ones_like(sums), where=counts > 0)
        return torch.from_numpy(means[:-1]).float()

    @torch.no_grad()
    def apply(self, model: nn.Module, after: Mask) -> Plan:
        """Change `model`, a copy: each layer's other weights take over what they can explain of the
        units that go, and the mean of the rest moves into a bias. Returns the biases that it adds.
        """
        plan, tensors = Plan(), named_tensors(model)
        for name, site in self._sites.layers.items():
            lost, weight = torch.from_numpy(~after[site.units]), tensors[name]
            mean = self.moments.layers[name].mean if site.calls else None
            if mean is None or not lost.any() or not after[self._coupling.removing_branch(name)]:
                continue
            axis = site.layer.weight_in_axis
            if not lost.all() and (regression := self._regression(name, weight)):
                left = regression.refitted(lost).to(weight)
            else:
                left = weight * along(~lost, weight, axis)
            change = (weight - left).movedim(axis, 1)
            groups = len(mean) // len(lost)
            change = change.reshape(groups, len(change) // groups, -1)
            carried = (change @ mean.reshape(groups, -1, 1).to(change)).flatten()
            weight.copy_(left)
            _carry(model, tensors, site, carried, plan, self._adds_biases)
        return plan

    def _regression(self, name: str, weight: Tensor) -> Regression | None:
        moments, axis = self.moments.layers.get(name), self._sites.layers[name].layer.weight_in_axis
        return Regression(moments, weight, axis) if moments and moments.rows else None


def _carry(
    model: nn.Module,
    tensors: dict[str, Tensor],
    site: LayerSite,
    mean: Tensor,
    plan: Plan,
    adds_bias: bool,
) -> None:
    layer, uses = site.layer, {call.node for call in site.calls}
    reader: Any = next(iter(layer.node.users)) if len(uses) == len(layer.node.users) == 1 else None
    module = model.get_submodule(path := module_of(layer))
    added = (
        [x for x in arguments(reader) if is_private_state(x)] if op_name(reader) == "add" else []
    )
    if layer.bias is not None and is_state(layer.bias) and layer.bias.users.keys() <= uses:
        if (bias := tensors[str(layer.bias.target)]).numel() == len(mean):
            bias += mean.view(bias.shape)
    elif (
        op_name(reader) == "batch_norm" and layer.out_axis == 1 and is_private_state(reader.args[3])
    ):
        tensors[reader.args[3].target].sub_(mean)
    elif adds_bias and isinstance(module, nn.Linear | _ConvNd) and layer.bias is None:
        if module.bias is None:
            Plan(biases=[path]).apply(model)
            plan.biases.append(path)
        assert module.bias is not None
        module.bias.add_(mean)
    elif added and shape(added[0]) == shape(layer.node)[layer.out_axis :]:  # `x @ weight + bias`
        tensors[added[0].target].add_(mean)
