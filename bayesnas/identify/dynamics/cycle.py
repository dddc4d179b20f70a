"""The Bayesian cycle on many networks at once, with a group for each lag and hidden unit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bayesnas.bayes.budget import Controller
from bayesnas.bayes.groups import Groups
from bayesnas.bayes.priors import Prior
from bayesnas.engine.cycle import Sample
from bayesnas.engine.observer import State
from bayesnas.identify.batched import WeightCycle, irreplaceable_curvature
from bayesnas.identify.dynamics.fitting import Fitter
from bayesnas.settings import Pruning

# A group goes when its prior variance is this share of its squared standard error.
NEGLIGIBLE = 0.01
# Linear models that differ by a common factor simulate alike. So that the shortest is found, the
# prior variance of an output's lag starts at `lag ** -AGEING`.
AGEING, LEAST_FIRST_VARIANCE = 6, 1e-3


class Evidence(Controller):
    """There is no budget: the curvature comes tempered, and a group stays if the data need it."""

    def __init__(self, prior: Prior, weight: Tensor) -> None:
        super().__init__(prior, [], prior.sum(torch.ones_like(weight)))
        self._weight = weight

    def decide(self, curvature: Tensor, progress: float) -> Tensor:
        prior = self.prior
        prior.update(self._weight, curvature, 1.0)
        return prior.variance() * prior.sum(curvature) > NEGLIGIBLE


class DynamicsCycle(WeightCycle):
    def __init__(self, fitter: Fitter, ages: Sequence[int], settings: Pruning) -> None:
        """`ages` has the lag of each regressor that is an output, and 1 for the others."""
        self.fitter, self.networks = fitter, fitter.networks
        groups = fitter.simulator.stepper.groups()
        numbers = groups + (groups.max() + 1) * torch.arange(len(fitter.folds))[:, None]
        super().__init__(fitter, Prior(Groups(numbers)).double(), settings)
        self.controller = Evidence(self.prior, self.networks.weight)
        first = (torch.tensor(ages).double() ** -AGEING).clamp(min=LEAST_FIRST_VARIANCE)
        self.prior.switch.view(len(numbers), -1)[:, : len(ages)] = first
        self.remove([])

    def curvature(self, batches: Sample) -> Tensor:
        """Neighbouring lags are near collinear, so only the curvature counts that is left once the
        other weights have made up for a change, as far as their prior lets them.
        """
        local = self.fitter.quadratic()
        prior = self.networks.variance.gather(1, local.chosen)
        curvature = local.curvature * prior.sqrt()[:, None] * prior.sqrt()[:, :, None]
        left = (irreplaceable_curvature(curvature, torch.ones_like(prior)) / prior).nan_to_num(0, 0)
        return torch.zeros_like(self.values()).scatter(1, local.chosen, left)

    def remove(self, batches: Sample) -> None:
        self.networks.variance.copy_(self.prior.element_variance())
        self.networks.weight.mul_(self.networks.variance > 0)

    def reshape(self, state: State) -> None:
        """Pruned weights are zeros, so no shape changes."""
