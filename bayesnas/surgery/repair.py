"""Make up for the units that a cut removes, from the statistics of what each layer reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from bayesnas.graph.nodes import arguments, is_private_state, is_state, op_name, shape
from bayesnas.kernels.cpu_products import fast_products
from bayesnas.modules import named_tensors
from bayesnas.operators.products import Product
from bayesnas.surgery.conditioning import Inputs
from bayesnas.surgery.coupling import Coupling
from bayesnas.surgery.plan import Plan
from bayesnas.surgery.planning import module_of
from bayesnas.surgery.sites import LayerSite, Sites
from bayesnas.surgery.units import Mask


@dataclass(frozen=True)
class Repair:
    """For the model that was measured, until it trains or is cut.

    `means` and `inputs` are by weight, and `branches` has the mean output of each, by unit.
    """

    coupling: Coupling
    sites: Sites
    means: Mapping[str, Tensor]
    inputs: Mapping[str, Sequence[Inputs]]
    branches: Mapping[int, Tensor]
    adds_biases: bool

    @torch.no_grad()
    @fast_products()
    def apply(self, model: nn.Module, after: Mask) -> Plan:
        """Change `model`, a copy: each layer's other weights take over what they can explain of the
        units that go, and the mean of the rest moves into a bias. Returns the biases that it adds.
        """
        plan, tensors = Plan(), named_tensors(model)
        for name, mean in self.means.items():
            site, weight = self.sites.layers[name], tensors[name]
            if after[site.units].all() or not after[self.coupling.removing_branch(name)]:
                continue
            product = Product(site.layer, weight)
            lost = torch.from_numpy(~after[site.units].repeat(product.taps)).to(mean.device)
            matrix = product.matrix(weight).to(mean)
            left = matrix * ~lost
            for block in self.inputs.get(name, ()):
                left[..., block.span] = block.refitted(matrix[..., block.span], lost[block.span])
            carried = ((matrix - left) @ mean[..., None]).flatten()
            weight.copy_(product.weight(left))
            if carry := carrier(model, tensors, site, self.adds_biases):
                carry(carried, plan)
        return plan


def carrier(
    model: nn.Module, tensors: Mapping[str, Tensor], site: LayerSite, adds_bias: bool
) -> Callable[[Tensor, Plan], Any] | None:
    """What adds a constant to each of the layer's outputs, if anything can."""
    layer, uses = site.layer, {call.node for call in site.calls}
    reader: Any = next(iter(layer.node.users)) if len(uses) == len(layer.node.users) == 1 else None
    module = model.get_submodule(path := module_of(layer))
    weight = tensors[str(layer.weight.target)]
    outputs = weight.shape[1 - layer.weight_in_axis]
    added = (
        [x for x in arguments(reader) if is_private_state(x)] if op_name(reader) == "add" else []
    )

    def new_bias(mean: Tensor, plan: Plan) -> None:
        if module.bias is None:
            Plan(biases=[path]).apply(model)
            plan.biases.append(path)
        module.bias.add_(mean)  # type: ignore[operator]

    if layer.bias is not None and is_state(layer.bias) and layer.bias.users.keys() <= uses:
        bias = tensors[str(layer.bias.target)]
        fits = bias.numel() == outputs
        return (lambda mean, _: bias.add_(mean.view(bias.shape))) if fits else None
    if op_name(reader) == "batch_norm" and layer.out_axis == 1 and is_private_state(reader.args[3]):
        return lambda mean, _: tensors[reader.args[3].target].sub_(mean)
    if adds_bias and isinstance(module, nn.Linear | _ConvNd) and layer.bias is None:
        return new_bias
    if added and shape(added[0]) == shape(layer.node)[layer.out_axis :]:  # `x @ weight + bias`
        return lambda mean, _: tensors[added[0].target].add_(mean)
    return None
