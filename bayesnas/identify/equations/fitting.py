"""Levenberg-Marquardt steps for many networks at once, under a Gaussian prior on their weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import State
from bayesnas.engine.trainer import Trainer
from bayesnas.identify.batched import scaled_cholesky
from bayesnas.identify.equations.networks import Jacobian, Networks, Which
from bayesnas.settings import Training

FIRST_DAMPING, LEAST_DAMPING, MOST_DAMPING = 1e-4, 1e-12, 1e4
PROGRESS = 1e-3  # a network rests once a step lowers its objective by less than this share


@dataclass
class Rows:
    """Samples of one output: `features` is `[monomials, rows]`, and `count` what they stand for."""

    features: Tensor
    targets: Tensor
    count: int

    @property
    def spread(self) -> float:
        """The targets' standard deviation, kept above zero."""
        return max(float(self.targets.std()), 1e-6 * float(self.targets.abs().mean()), 1e-50)

    def part(self, rows: Tensor | slice) -> "Rows":
        targets = self.targets[rows]
        return Rows(self.features[:, rows].contiguous(), targets, len(targets))

    def compressed(self) -> "Rows":
        """Few rows, on which every polynomial has the same mean squared error as on these."""
        triangle = torch.linalg.qr(torch.cat([self.features, self.targets[None]]).T, mode="r").R
        columns = triangle.T * (len(triangle) / len(self.targets)) ** 0.5
        return Rows(columns[:-1].contiguous(), columns[-1], self.count)

    def errors(self, networks: Networks) -> Tensor:
        """Each network's mean squared error; infinite if it leaves an operation's domain."""
        errors = (networks(self.features) - self.targets).square().mean(1)
        return errors.nan_to_num(torch.inf, torch.inf)


class Fitter(Trainer):
    """Minimises `mean((y - f)^2) + sum(precision * w^2)`. An epoch is one step on all rows."""

    def __init__(
        self, networks: Networks, rows: Rows, settings: Training, hardware: Hardware
    ) -> None:
        super().__init__(networks, [(rows.features, rows.targets)], settings, hardware)
        self.networks, self.rows = networks, rows
        self.damping = networks.weight.new_full([len(networks)], FIRST_DAMPING)
        self.penalise(torch.zeros_like(networks.weight))

    def penalise(self, precision: Tensor) -> None:
        self.precision = precision.where(self.networks.free, 0)
        self.moving = torch.ones(len(self.networks), dtype=torch.bool)
        self.damping.clamp_(max=FIRST_DAMPING)
        self._solved = False

    def jacobian(self) -> Jacobian:
        networks, features = self.networks, self.rows.features
        _, slopes = networks.evaluate(networks.weight, slice(None), features)
        return Jacobian(slopes, features, networks.free)

    def solve_linear(self) -> None:
        """Give every network the best linear weights for its other ones."""
        weight, self._objective = self._with_best_linear(self.networks.weight, slice(None))
        self.networks.weight.copy_(weight.where(self._objective.isfinite()[:, None, None], 0))
        self.moving &= (self.networks.free & ~self.networks.linear()).flatten(1).any(1)
        self._solved = True

    def _update(self, inputs: Tensor, targets: Tensor) -> bool:
        if not self._solved:
            self.solve_linear()
        if self.moving.any():
            self._advance(self.moving.nonzero()[:, 0])
        return self.observer.stop_requested

    def _advance(self, which: Tensor) -> None:
        """Solving for the linear weights after each step keeps it from crawling along valleys."""
        networks, damping = self.networks, self.damping[which]
        weight, before = networks.weight[which], self._objective[which]
        dampings = damping[:, None, None] * ~networks.linear()[which].expand_as(weight)
        step, _ = self._newton(weight, which, networks.free[which], dampings)
        trial, after = self._with_best_linear(weight + step, which)
        better = after < before
        networks.weight[which[better]], self._objective[which[better]] = (
            trial[better],
            after[better],
        )
        self.damping[which] = (damping * torch.where(better, 0.02, 20.0)).clamp(min=LEAST_DAMPING)
        settled = (after - before).abs() <= PROGRESS * before
        self.moving[which] = ~settled & (damping < MOST_DAMPING)

    def _with_best_linear(self, weight: Tensor, which: Which) -> tuple[Tensor, Tensor]:
        linear = (self.networks.free & self.networks.linear())[which]
        step, residuals = self._newton(weight, which, linear, torch.zeros_like(weight))
        weight = weight + step
        objective = residuals.square().mean(1) + (self.precision[which] * weight**2).sum((1, 2))
        return weight, objective.nan_to_num(torch.inf, torch.inf)

    def _newton(
        self, weight: Tensor, which: Which, mask: Tensor, dampings: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The step in the weights of `mask`, and the residuals that it is expected to leave."""
        outputs, slopes = self.networks.evaluate(weight, which, self.rows.features)
        jacobian = Jacobian(slopes, self.rows.features, mask)
        residuals, precision = self.rows.targets - outputs, jacobian.pack(self.precision[which])
        descent = (residuals[:, None] @ jacobian.matrix.mT)[:, 0] / residuals.shape[1]
        descent -= precision * jacobian.pack(weight)
        curvature = jacobian.gauss_newton()
        added = precision + jacobian.pack(dampings) * curvature.diagonal(0, 1, 2)
        factor, scale = scaled_cholesky(curvature, added)
        step = torch.cholesky_solve((descent * scale)[..., None], factor)[..., 0] * scale
        return jacobian.unpack(step), residuals - (step[:, None] @ jacobian.matrix)[:, 0]

    def bind(self, momenta: State) -> None:
        """There is no optimiser to set up."""

    def seed(self, *key: int) -> None:
        """Steps draw no random numbers."""

    def _log(self) -> None:
        """A mean loss over restarts would say little."""
