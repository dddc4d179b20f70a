"""The cycle's parts and policy for many networks at once: a group for each lag and hidden unit."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bayesnas.bayes.groups import Groups
from bayesnas.bayes.priors import Prior
from bayesnas.identify.dynamics.fitting import SimulationFitter
from bayesnas.identify.linear_algebra import irreplaceable_curvature

# A group goes when its prior variance is this share of its squared standard error.
NEGLIGIBLE = 0.01
# Linear models that differ by a common factor simulate alike. So that the shortest is found, the
# prior variance of an output's lag starts at `lag ** -AGEING`.
AGEING, LEAST_FIRST_VARIANCE = 6, 1e-3


class LagEvidence:
    """There is no budget: the curvature comes tempered, and a group stays if the data need it."""

    def __init__(self, prior: Prior) -> None:
        self.prior = prior

    def decide(self, values: Tensor, curvature: Tensor, progress: float) -> Tensor:
        self.prior.update(values, curvature, 1.0)
        return self.prior.variance() * self.prior.sum(curvature) > NEGLIGIBLE

    def met(self) -> bool:
        return True


class LagsAndUnits:
    """The groups of every network, and their prior. A pruned weight is a zero."""

    def __init__(
        self, fitter: SimulationFitter, ages: Sequence[int], seed: Callable[..., None]
    ) -> None:
        """`ages` has the lag of each regressor that is an output, and 1 for the others."""
        self.fitter, self.networks, self._seed = fitter, fitter.networks, seed
        groups = fitter.simulator.stepper.groups()
        numbers = groups + (groups.max() + 1) * torch.arange(len(fitter.folds))[:, None]
        self.prior = Prior(Groups(numbers)).double()
        first = (torch.tensor(ages).double() ** -AGEING).clamp(min=LEAST_FIRST_VARIANCE)
        self.prior.switch.view(len(numbers), -1)[:, : len(ages)] = first
        self.cut(0)

    def values(self) -> Tensor:
        return self.networks.weight

    def curvature(self, cycle: int) -> Tensor:
        """Neighbouring lags are near collinear, so only the curvature counts that is left once the
        other weights have made up for a change, as far as their prior lets them.
        """
        self._seed(3, cycle)
        local = self.fitter.quadratic(self.fitter.dynamics.horizon)
        prior = self.networks.variance.gather(1, local.chosen)
        curvature = local.curvature * prior.sqrt()[:, None] * prior.sqrt()[:, :, None]
        left = (irreplaceable_curvature(curvature, torch.ones_like(prior)) / prior).nan_to_num(0, 0)
        return torch.zeros_like(self.values()).scatter(1, local.chosen, left)

    def cut(self, cycle: int) -> None:
        self.networks.variance.copy_(self.prior.element_variance())
        self.networks.weight.mul_(self.networks.variance > 0)
