"""The cycle's parts and policy for many equation networks, each tempered by its own noise."""

import math

from torch import Tensor

from bayesnas.bayes.budget import keep_uncertain
from bayesnas.bayes.priors import Prior
from bayesnas.identify.equations.fitting import EquationFitter
from bayesnas.identify.linear_algebra import irreplaceable_curvature

BREADTH = 10.0  # the first prior lets each weight move the output by this many times its size
LEAST_CURVATURE = 1e-100


class Tempering:
    """Sets a network's temperature from its residuals, in place of a budget.

    The prior works in each weight's tempered standard error, which is measured anew every cycle.
    In those units a lone weight `w` settles at the variance `max(0, w^2 - 1)`, so the threshold
    of entropy applies whatever the units of the data.
    """

    def __init__(
        self, fitter: EquationFitter, prior: Prior, variance: Tensor, least: Tensor
    ) -> None:
        """`variance` is the first prior's, and `least` each network's lowest temperature."""
        self.fitter, self.prior, self.least = fitter, prior, least
        self.unit, self._temperature = variance.sqrt(), least[:, None, None]
        prior.switch = prior.sum(fitter.networks.free.double()) * prior.alive

    def temperature(self) -> Tensor:
        """A weight stays if its squared t-statistic exceeds `2 ln(rows)`."""
        networks, rows = self.fitter.networks, self.fitter.rows
        spare = (rows.count - networks.free.sum((1, 2))).clamp(min=rows.count / 4)
        noise = rows.errors(networks).nan_to_num(posinf=0) / spare
        return (2 * math.log(rows.count) * noise).maximum(self.least)[:, None, None]

    def decide(self, values: Tensor, curvature: Tensor, progress: float) -> Tensor:
        prior, networks, temperature = self.prior, self.fitter.networks, self.temperature()
        unit = (temperature / curvature.clamp(min=LEAST_CURVATURE)).sqrt()
        scaled, before = values * networks.free / unit, values / self.unit
        change = prior.sum(scaled.square()) / prior.sum(before.square() * networks.free)
        prior.switch *= change.nan_to_num(0, 0)
        prior.update(scaled, networks.free.double(), 1.0)
        self.unit, self._temperature = unit, temperature
        return keep_uncertain(prior)

    def met(self) -> bool:
        return True

    def precision(self) -> Tensor:
        """The quadratic that touches the reweighted penalty at the present weights."""
        return self._temperature / (self.prior.element_variance() * self.unit.square())


class EquationTerms:
    """The weights of every network. After a cut, the fitter has the penalty of `tempering`."""

    def __init__(self, fitter: EquationFitter, tempering: Tempering) -> None:
        self.fitter, self.networks = fitter, fitter.networks
        self.tempering, self.prior = tempering, tempering.prior
        fitter.penalise(tempering.precision())

    def values(self) -> Tensor:
        return self.networks.weight

    def curvature(self, cycle: int) -> Tensor:
        """Monomials are near collinear, so the diagonal would overrate every one of them."""
        jacobian = self.fitter.jacobian()
        precision = jacobian.pack(self.fitter.precision)
        return jacobian.unpack(irreplaceable_curvature(jacobian.gauss_newton(), precision))

    def cut(self, cycle: int) -> None:
        self.networks.keep(self.prior.element_variance() > 0)
        self.prior.alive &= self.prior.sum(self.networks.free.double()) > 0
        self.fitter.penalise(self.tempering.precision())


def broad_variance(fitter: EquationFitter) -> Tensor:
    """A prior variance that hardly holds any weight back."""
    jacobian = fitter.jacobian()
    curvature = jacobian.unpack(jacobian.matrix.square().mean(2)).nan_to_num(0)
    size = fitter.rows.targets.square().mean()
    return BREADTH**2 * size / curvature.clamp(min=LEAST_CURVATURE) + fitter.networks.weight**2
