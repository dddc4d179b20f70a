"""The Levenberg-Marquardt step, for a batch of small networks at once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bayesnas.identify.linear_algebra import scaled_cholesky

Attempt = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From steps, and the numbers of the networks that take them, to new weights and objectives."""


@dataclass
class NormalEquations:
    """`(curvature + diag(precision)) step = descent`, with a first axis for the networks."""

    curvature: Tensor
    precision: Tensor
    descent: Tensor

    def solve(self, which: Tensor | slice = slice(None), added: Tensor | float = 0.0) -> Tensor:
        """The steps of the networks `which`, with `added` on the diagonal."""
        factor, scale = scaled_cholesky(self.curvature[which], self.precision[which] + added)
        descent = (self.descent[which] * scale)[..., None]
        return torch.cholesky_solve(descent, factor)[..., 0] * scale


@dataclass(frozen=True)
class Marquardt:
    """Each network has its own damping, which falls after a good step and rises after a bad one."""

    first: float
    least: float
    most: float
    fall: float
    rise: float
    tries: int  # within one step, on the same normal equations

    def step(
        self,
        weight: Tensor,
        damping: Tensor,
        before: Tensor,
        equations: NormalEquations,
        metric: Tensor,
        attempt: Attempt,
    ) -> Tensor:
        """Update `weight` and `damping` in place, and return the objectives of the last tries.

        A network moves only if that takes its objective below `before`. `metric` is what a
        damping of 1 adds to the diagonal.
        """
        which, after = torch.arange(len(weight)), before.clone()
        for _ in range(self.tries):
            step = equations.solve(which, damping[which, None] * metric[which])
            trial, after[which] = attempt(step, which)
            better = after[which] < before[which]
            weight[which[better]] = trial[better]
            changed = damping[which] * torch.where(better, self.fall, self.rise)
            damping[which] = changed.clamp(self.least, self.most)
            if not len(which := which[~better]):
                break
        return after
