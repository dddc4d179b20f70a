"""What the surgery tests share."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bayesnas.graph.compare import mismatch
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.graph.prunable import Prunable


class Wired(nn.Module):
    """A model from named parts and a function of the model and its input."""

    def __init__(self, wiring: Callable, **parts: nn.Module | Tensor) -> None:
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x: Tensor) -> Tensor:
        return self.wiring(self, x)


@torch.no_grad()
def enliven(model: nn.Module, inputs: Tensor) -> nn.Module:
    """Make every path matter: zero or tiny initial scales would hide a wrong cut."""
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            scales = parameter.max() > 0 or parameter.dim() == 1
            parameter.uniform_(*((0.2, 0.8) if scales else (-0.1, 0.1)))
    norms = {m: m.momentum for m in model.modules() if hasattr(m, "momentum")}
    for norm in norms:
        norm.momentum = 1.0
    model.train()(inputs.clone())
    for norm, momentum in norms.items():
        norm.momentum = momentum
        if getattr(norm, "running_var", None) is not None:
            norm.running_var += 0.1
    return model.eval()


def random_mask(network: Prunable, share: float = 0.6) -> Tensor:
    scores = torch.rand(len(network.keep))
    return network.legalise(scores < share, scores)


def mask_within(network: Prunable, macs: float) -> Tensor:
    """Random units up to a budget, and all residual branches but one."""
    scores = torch.rand(len(network.keep))
    branches = [group.units for group in network.groups if group.kind == "branch"]
    for position, unit in enumerate(branches):
        scores[unit] = float(position != len(branches) // 2)
    low, high = 0.0, 1.0
    for _ in range(20):
        middle = (low + high) / 2
        fits = network.macs(network.legalise(scores > middle, scores)) <= macs
        low, high = (low, middle) if fits else (middle, high)
    return network.legalise(scores > high, scores)


def masked_original(model: nn.Module, network: Prunable, keep: Tensor) -> nn.Module | None:
    """`model` itself with zeros for what `keep` removes: an oracle that runs no rewritten graph.

    None if zero weights cannot express the mask.
    """
    dense = copy.deepcopy(network.model.state_dict())
    unfolded = network.model
    network.fold(keep.float())
    masked = copy.deepcopy(model)
    extra = masked.load_state_dict(network.model.state_dict(), strict=False).unexpected_keys
    network.model = unfolded
    network.model.load_state_dict(dense)
    return None if any(name.startswith("surgery.") for name in extra) else masked


def assert_costs_are_exact(network: Prunable, inputs: Tensor) -> None:
    assert count_macs(network.model, inputs) == network.macs(network.keep)
    assert count_params(network.model) == network.params(network.keep)


def cut_and_check(model: nn.Module, network: Prunable, keep: Tensor, inputs: Tensor) -> None:
    """The first cut of `network` equals `model` masked, and costs what was predicted."""
    assert count_macs(model, inputs) == network.macs(network.keep)
    reference = masked_original(model, network, keep)
    assert reference is not None
    network.cut(keep)
    assert mismatch(network.model, reference, inputs) < 1e-4
    assert mismatch(network.model, model, inputs) > 1e-3, "the cut changed nothing"
    assert_costs_are_exact(network, inputs)
