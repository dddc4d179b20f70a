"""Fitting many networks at once to the error of their simulations."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bayesnas.identify.dynamics.series import Runs, Series
from bayesnas.identify.dynamics.settings import Dynamics
from bayesnas.identify.dynamics.simulation import Simulator
from bayesnas.identify.marquardt import Marquardt, NormalEquations

MOST_ROWS = 4000  # of one step
MARQUARDT = Marquardt(first=1e-2, least=1e-10, most=1e3, fall=1 / 5, rise=6, tries=4)
MOST_CORRELATION = 0.99
LEAST_NOISE = 1e-8  # of the outputs' variance, so that exact data have a temperature too


class Population(nn.Module):
    """A row for each network. Network `n` holds out fold `n % folds`."""

    weight: Tensor
    variance: Tensor  # of each weight's prior; 0 once it is pruned
    damping: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("variance", torch.ones_like(weight))
        self.register_buffer("damping", torch.full_like(weight[:, 0], MARQUARDT.first))


@dataclass
class Quadratic:
    """The tempered loss about the present weights, in the weights `chosen` that are not pruned."""

    runs: Runs
    chosen: Tensor
    memory: Tensor  # the share of an error that is put down to the last one
    scale: Tensor  # on what is left: `temperature ** -0.5`, or 0 past the end of a run
    descent: Tensor
    curvature: Tensor
    errors: Tensor


class SimulationFitter:
    """Minimises `sum(error^2) / temperature + sum(weight^2 / variance)`."""

    def __init__(self, simulator: Simulator, series: Series, dynamics: Dynamics) -> None:
        self.simulator, self.series, self.dynamics = simulator, series, dynamics
        self.folds = torch.arange(series.folds).repeat(dynamics.restarts)
        self.networks = Population(simulator.stepper.initial(len(self.folds)))

    def quadratic(self, horizon: int) -> Quadratic:
        runs = self.series.training(horizon, MOST_ROWS).of(self.folds)
        alive = self.networks.variance > 0
        order = alive.int().argsort(dim=1, descending=True, stable=True)
        chosen = order[:, : max(1, int(alive.sum(1).max()))]
        outputs, jacobian = self.simulator.with_jacobian(
            self.networks.weight, runs.inputs, runs.start, chosen
        )
        errors = runs.errors(outputs)
        memory = self.dynamics.drift * _correlation(errors)[:, None, None]
        news = _news(errors, memory) * runs.mask
        temperature = self._temperature(runs, news)
        scale = runs.mask * temperature.rsqrt()[:, None, None]
        jacobian = _news(jacobian, memory[..., None]) if self.dynamics.drift else jacobian
        jacobian = jacobian.mul_(scale[..., None]).flatten(1, 3)
        descent = ((news * scale).flatten(1)[:, None] @ jacobian)[:, 0]
        # An unstable network's sensitivities can overflow.
        curvature = (jacobian.mT @ jacobian).nan_to_num_(0, 0, 0)
        return Quadratic(runs, chosen, memory, scale, descent, curvature, errors)

    def _temperature(self, runs: Runs, errors: Tensor) -> Tensor:
        """The errors' variance, times the samples that count as one because they are correlated.

        That factor is at least `ln(samples)`, as in the Bayesian information criterion.
        """
        correlation, least = _correlation(errors), math.log(len(self.series.outputs))
        repeats = ((1 + correlation) / (1 - correlation)).clamp(min=least)
        variance = runs.mean(errors.square()).clamp(min=LEAST_NOISE)
        return self.dynamics.temperature * repeats * variance

    def step(self, horizon: int) -> float:
        """One step on runs of up to `horizon` samples. Returns the median loss before it."""
        networks, local = self.networks, self.quadratic(horizon)
        runs, deviation = local.runs, networks.variance.gather(1, local.chosen).sqrt()
        # In units of the prior's deviation, its precision is 1 and a pruned weight cannot move.
        curvature = local.curvature * deviation[:, None] * deviation[:, :, None]
        weight = (networks.weight.gather(1, local.chosen) / deviation).where(deviation > 0, 0)
        descent = local.descent * deviation - weight
        # Damping is equal in the weights' own units, or it would keep them from shrinking to zero.
        diagonal = local.curvature.diagonal(0, 1, 2).where(deviation > 0, torch.nan)
        typical = diagonal.nanmean(1, keepdim=True).nan_to_num(0) * deviation.square()

        def objective(errors: Tensor, weight: Tensor, which: Tensor) -> Tensor:
            loss = (_news(errors, local.memory[which]) * local.scale[which]).square()
            return loss.sum((1, 2, 3)) + weight.square().sum(1)

        def attempt(step: Tensor, which: Tensor) -> tuple[Tensor, Tensor]:
            own, change = runs.of(which), step * deviation[which]
            trial = networks.weight[which].scatter_add(1, local.chosen[which], change)
            errors = own.errors(self.simulator(trial, own.inputs, own.start))
            return trial, objective(errors, weight[which] + step, which)

        before = objective(local.errors, weight, torch.arange(len(weight)))
        equations = NormalEquations(curvature, torch.ones_like(weight), descent)
        MARQUARDT.step(networks.weight, networks.damping, before, equations, typical, attempt)
        return float(runs.mean(local.errors.square()).mean(1).median()) / 2


def _correlation(errors: Tensor) -> Tensor:
    """Of successive errors, as `[networks, outputs]`."""
    products = (errors[:, :, 1:] * errors[:, :, :-1]).sum((1, 2))
    return (products / errors.square().sum((1, 2))).nan_to_num(0).clamp(0, MOST_CORRELATION)


def _news(values: Tensor, memory: Tensor) -> Tensor:
    """What each step adds to a first-order autoregression."""
    news = values.clone()
    news[:, :, 1:].addcmul_(values[:, :, :-1], memory, value=-1)
    return news
