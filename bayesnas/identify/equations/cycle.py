"""The Bayesian cycle on many equation networks at once, each tempered by its own noise."""

import math

import torch
from torch import Tensor

from bayesnas.bayes.budget import Controller, keep_uncertain
from bayesnas.bayes.priors import Prior
from bayesnas.engine.cycle import Sample
from bayesnas.identify.batched import WeightCycle, irreplaceable_curvature
from bayesnas.identify.equations.fitting import Fitter
from bayesnas.identify.equations.prior import prior_for
from bayesnas.settings import Pruning

BREADTH = 10.0  # the first prior lets each weight move the output by this many times its size
LEAST_CURVATURE = 1e-100


class Tempering(Controller):
    """Sets a network's temperature from its residuals, in place of a budget.

    The prior works in each weight's tempered standard error, which is measured anew every cycle.
    In those units a lone weight `w` settles at the variance `max(0, w^2 - 1)`, so the threshold
    of entropy applies whatever the units of the data.
    """

    def __init__(self, fitter: Fitter, prior: Prior, variance: Tensor, least: Tensor) -> None:
        """`variance` is the first prior's, and `least` each network's lowest temperature."""
        super().__init__(prior, [], prior.sum(torch.ones_like(fitter.networks.weight)))
        self.fitter, self.least = fitter, least
        self.unit, self._temperature = variance.sqrt(), least[:, None, None]
        prior.switch = prior.sum(fitter.networks.free.double()) * prior.alive

    def temperature(self) -> Tensor:
        """A weight stays if its squared t-statistic exceeds `2 ln(rows)`."""
        networks, rows = self.fitter.networks, self.fitter.rows
        spare = (rows.count - networks.free.sum((1, 2))).clamp(min=rows.count / 4)
        noise = rows.errors(networks).nan_to_num(posinf=0) / spare
        return (2 * math.log(rows.count) * noise).maximum(self.least)[:, None, None]

    def decide(self, curvature: Tensor, progress: float) -> Tensor:
        prior, networks, temperature = self.prior, self.fitter.networks, self.temperature()
        unit = (temperature / curvature.clamp(min=LEAST_CURVATURE)).sqrt()
        values, before = networks.weight * networks.free / unit, networks.weight / self.unit
        change = prior.sum(values.square()) / prior.sum(before.square() * networks.free)
        prior.switch *= change.nan_to_num(0, 0)
        prior.update(values, networks.free.double(), 1.0)
        self.unit, self._temperature = unit, temperature
        return keep_uncertain(prior)

    def precision(self) -> Tensor:
        """The quadratic that touches the reweighted penalty at the present weights."""
        return self._temperature / (self.prior.element_variance() * self.unit.square())


class EquationCycle(WeightCycle):
    def __init__(self, fitter: Fitter, variance: Tensor, least: Tensor, settings: Pruning) -> None:
        self.fitter, self.networks = fitter, fitter.networks
        super().__init__(fitter, prior_for(self.networks), settings)
        self.controller = self.tempering = Tempering(fitter, self.prior, variance, least)
        fitter.penalise(self.tempering.precision())

    def curvature(self, batches: Sample) -> Tensor:
        """Monomials are near collinear, so the diagonal would overrate every one of them."""
        jacobian = self.fitter.jacobian()
        precision = jacobian.pack(self.fitter.precision)
        return jacobian.unpack(irreplaceable_curvature(jacobian.gauss_newton(), precision))

    def remove(self, batches: Sample) -> None:
        self.networks.keep(self.prior.element_variance() > 0)
        self.prior.alive &= self.prior.sum(self.networks.free.double()) > 0
        self.fitter.penalise(self.tempering.precision())


def broad_variance(fitter: Fitter) -> Tensor:
    """A prior variance that hardly holds any weight back."""
    jacobian = fitter.jacobian()
    curvature = jacobian.unpack(jacobian.matrix.square().mean(2)).nan_to_num(0)
    size = fitter.rows.targets.square().mean()
    return BREADTH**2 * size / curvature.clamp(min=LEAST_CURVATURE) + fitter.networks.weight**2
