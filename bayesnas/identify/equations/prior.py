"""The priors of equation networks."""

import torch
from torch import Tensor

from bayesnas.bayes.groups import Groups
from bayesnas.bayes.priors import CEILING, Prior
from bayesnas.bayes.updates import in_series
from bayesnas.identify.equations.networks import MathNets, units_of
from bayesnas.identify.equations.operations import ARGUMENT, FIRST, KINDS


class DependentPrior(Prior):
    """MathONet's fused prior, on each weight and on each polynomial.

    A weight of a unit stays only while some predecessor and some successor do (5.5): the weights
    of the argument precede those that multiply the result. A pinned weight is always on.
    """

    def __init__(self, networks: MathNets) -> None:
        shape = networks.weight.shape
        super().__init__(Groups.spanning(shape), Groups.spanning(shape, [2]))
        self._pinned = units_of(~networks.free & (networks.weight != 0))[:, :, ARGUMENT].any(2)

    def update(self, weight: Tensor, curvature: Tensor, temperature: Tensor | float) -> None:
        """The first polynomial is no unit's. Shrinking it as a whole would move weight from its
        true terms to those that resemble them.
        """
        super().update(weight, curvature, temperature)
        self.switch[weight.numel() :: weight.shape[1]] = CEILING

    def element_variance(self, switch: Tensor | None = None) -> Tensor:
        """The rule decides what is removed, and leaves the penalty as it is."""
        return in_series(*self.spread(super().variance(switch)))

    def variance(self, switch: Tensor | None = None) -> Tensor:
        elements = self.element_variance(switch)
        sums = units_of(elements).sum(3)
        neighbours = torch.full_like(elements[..., 0], torch.inf)
        units_of(neighbours)[..., ARGUMENT] = sums[..., FIRST:].sum(2)
        predecessors = sums[..., ARGUMENT].masked_fill(self._pinned, torch.inf)
        units_of(neighbours)[..., FIRST:] = predecessors[..., None]
        ruled = in_series(elements, neighbours[..., None])
        return torch.cat([ruled.flatten(), super().variance(switch)[elements.numel() :]])


def prior_for(networks: MathNets) -> Prior:
    """Hill networks have the single prior."""
    hill = (networks.kinds == KINDS["hill"]).any()
    prior = Prior(Groups.spanning(networks.weight.shape)) if hill else DependentPrior(networks)
    prior.alive.copy_(prior.sum(networks.free.float()) > 0)
    return prior.double()
