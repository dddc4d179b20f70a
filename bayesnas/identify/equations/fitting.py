"""Fitting many equation networks at once, under a Gaussian prior on their weights."""

import torch
from torch import Tensor

from bayesnas.engine.observer import Observer
from bayesnas.errors import Stopped
from bayesnas.identify.equations.networks import Jacobian, MathNets, Which
from bayesnas.identify.equations.rows import Rows
from bayesnas.identify.marquardt import Marquardt, NormalEquations

MARQUARDT = Marquardt(first=1e-4, least=1e-12, most=1e4, fall=0.02, rise=20, tries=1)
PROGRESS = 1e-3  # a network rests once a step lowers its objective by less than this share


class EquationFitter:
    """Minimises `mean((y - f)^2) + sum(precision * w^2)`."""

    def __init__(self, networks: MathNets, rows: Rows, observer: Observer) -> None:
        """`observer` is only asked whether to stop. A fit takes seconds, so it is not saved."""
        self.networks, self.rows, self._observer = networks, rows, observer
        self.damping = networks.weight.new_full([len(networks)], MARQUARDT.first)
        self.penalise(torch.zeros_like(networks.weight))

    def penalise(self, precision: Tensor) -> None:
        self.precision = precision.where(self.networks.free, 0)
        self.moving = torch.ones(len(self.networks), dtype=torch.bool)
        self.damping.clamp_(max=MARQUARDT.first)
        self._solved = False

    def jacobian(self) -> Jacobian:
        networks = self.networks
        return self.rows.linearised(networks, networks.weight, slice(None), networks.free)[1]

    def solve_linear(self) -> None:
        """Give every network the best linear weights for its other ones."""
        weight, self._objective = self._with_best_linear(self.networks.weight, slice(None))
        self.networks.weight.copy_(weight.where(self._objective.isfinite()[:, None, None], 0))
        self.moving &= (self.networks.free & ~self.networks.linear()).flatten(1).any(1)
        self._solved = True

    def fit(self, steps: int) -> None:
        if not self._solved:
            self.solve_linear()
        for _ in range(steps):
            if self._observer.stop_requested:
                raise Stopped
            if self.moving.any():
                self._step(self.moving.nonzero()[:, 0])

    def _step(self, which: Tensor) -> None:
        """Solving for the linear weights after each step keeps it from crawling along valleys."""
        networks, damping = self.networks, self.damping[which]
        weight, before = networks.weight[which], self._objective[which]
        equations, jacobian, _ = self._linearised(weight, which, networks.free[which])
        nonlinear = jacobian.pack((~networks.linear()[which]).expand_as(weight).double())
        metric = nonlinear * equations.curvature.diagonal(0, 1, 2)

        def attempt(step: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
            """With one try a step, all of `which` take it."""
            return self._with_best_linear(weight + jacobian.unpack(step), which)

        stuck = damping >= MARQUARDT.most
        after = MARQUARDT.step(weight, damping, before, equations, metric, attempt)
        networks.weight[which], self.damping[which] = weight, damping
        self._objective[which] = after.minimum(before)
        self.moving[which] = ~((after - before).abs() <= PROGRESS * before) & ~stuck

    def _with_best_linear(self, weight: Tensor, which: Which) -> tuple[Tensor, Tensor]:
        linear = (self.networks.free & self.networks.linear())[which]
        equations, jacobian, residuals = self._linearised(weight, which, linear)
        step = equations.solve()
        weight = weight + jacobian.unpack(step)
        residuals -= (step[:, None] @ jacobian.matrix)[:, 0]
        objective = residuals.square().mean(1) + (self.precision[which] * weight**2).sum((1, 2))
        return weight, objective.nan_to_num(torch.inf, torch.inf)

    def _linearised(
        self, weight: Tensor, which: Which, mask: Tensor
    ) -> tuple[NormalEquations, Jacobian, Tensor]:
        """In the weights of `mask`. The last of the three is the residuals."""
        residuals, jacobian = self.rows.linearised(self.networks, weight, which, mask)
        precision = jacobian.pack(self.precision[which])
        descent = (residuals[:, None] @ jacobian.matrix.mT)[:, 0] / residuals.shape[1]
        descent -= precision * jacobian.pack(weight)
        return NormalEquations(jacobian.gauss_newton(), precision, descent), jacobian, residuals
