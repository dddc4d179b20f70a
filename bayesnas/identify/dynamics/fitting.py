"""Levenberg-Marquardt steps on the simulation error of many networks at once."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import State
from bayesnas.engine.trainer import Trainer
from bayesnas.identify.batched import scaled_cholesky
from bayesnas.identify.dynamics.series import Runs, Series
from bayesnas.identify.dynamics.settings import Dynamics
from bayesnas.identify.dynamics.simulation import Simulator
from bayesnas.settings import Training

WARMUP_HORIZONS = (1,) * 6 + (8,) * 6 + (32,) * 6  # a long simulation is chaotic to start from
MOST_ROWS = 4000  # of one step
FIRST_DAMPING, LEAST_DAMPING, MOST_DAMPING = 1e-2, 1e-10, 1e3
TRIES = 4  # of more damping, within one step
MOST_CORRELATION = 0.99
LEAST_NOISE = 1e-8  # of the outputs' variance, so that exact data have a temperature too


class Networks(nn.Module):
    """A row for each network. Network `n` holds out fold `n % folds`."""

    weight: Tensor
    variance: Tensor  # of each weight's prior; 0 once it is pruned
    damping: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("variance", torch.ones_like(weight))
        self.register_buffer("damping", torch.full_like(weight[:, 0], FIRST_DAMPING))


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


class Fitter(Trainer):
    """Minimises `sum(error^2) / temperature + sum(weight^2 / variance)`. An epoch is one step."""

    def __init__(
        self,
        simulator: Simulator,
        series: Series,
        dynamics: Dynamics,
        settings: Training,
        hardware: Hardware,
    ) -> None:
        self.simulator, self.series, self.dynamics = simulator, series, dynamics
        self.folds = torch.arange(series.folds).repeat(dynamics.restarts)
        hardware.seed(settings.seed)
        self.networks = Networks(simulator.stepper.initial(len(self.folds)))
        super().__init__(self.networks, [(series.inputs, series.outputs)], settings, hardware)

    def quadratic(self) -> Quadratic:
        horizons = [self.dynamics.horizon, *WARMUP_HORIZONS[self.step : self.step + 1]]
        runs = self.series.training(min(horizons), MOST_ROWS).of(self.folds)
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

    def _update(self, inputs: Tensor, targets: Tensor) -> bool:
        networks, local = self.networks, self.quadratic()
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

        which = torch.arange(len(weight))
        before = objective(local.errors, weight, which)
        for _ in range(TRIES):
            damping, own = networks.damping[which], runs.of(which)
            factor, scale = scaled_cholesky(curvature[which], 1 + damping[:, None] * typical[which])
            step = torch.cholesky_solve((descent[which] * scale)[..., None], factor)[..., 0] * scale
            trial = networks.weight[which].scatter_add(
                1, local.chosen[which], step * deviation[which]
            )
            errors = own.errors(self.simulator(trial, own.inputs, own.start))
            better = objective(errors, weight[which] + step, which) < before[which]
            networks.weight[which[better]] = trial[better]
            damping *= torch.where(better, 1 / 5, 6)
            networks.damping[which] = damping.clamp(LEAST_DAMPING, MOST_DAMPING)
            if not len(which := which[~better]):
                break
        self._recent.append(runs.mean(local.errors.square()).mean(1).median())
        return self.observer.stop_requested

    def bind(self, momenta: State) -> None:
        """There is no optimiser to set up."""

    def _log(self) -> None:
        self.observer.scalars(self.step, {"train/loss": float(self._recent[-1]) / 2})
        self._recent.clear()


def _correlation(errors: Tensor) -> Tensor:
    """Of successive errors, as `[networks, outputs]`."""
    products = (errors[:, :, 1:] * errors[:, :, :-1]).sum((1, 2))
    return (products / errors.square().sum((1, 2))).nan_to_num(0).clamp(0, MOST_CORRELATION)


def _news(values: Tensor, memory: Tensor) -> Tensor:
    """What each step adds to a first-order autoregression."""
    news = values.clone()
    news[:, :, 1:].addcmul_(values[:, :, :-1], memory, value=-1)
    return news
