"""Equations for rates, without differentiating the data.

For a window `w` that vanishes at its ends, `x' = f(x)` gives `-integral(w' x) = integral(w f(x))`.
Both sides average the noise of `x`, and each window is one row of a regression.
"""

from collections.abc import Sequence

import numpy as np
import scipy.linalg
import torch
from scipy.interpolate import BSpline
from torch import Tensor

from bayesnas.identify.equations.monomials import Monomials
from bayesnas.identify.equations.rows import Rows
from bayesnas.identify.equations.trajectories import Trajectory

NODES = 3  # of Gauss's rule, between two knots
WINDOW_DEGREE = 3
STRIDE = 2  # knots of the data's spline from one window to the next; narrower ones see only noise
# Between knots, over all trajectories. The windows' matrices are dense.
FEWEST_INTERVALS, MOST_INTERVALS, MOST_WINDOWS = 80, 1000, 250


class WeakForm:
    """The windows are B-splines. `states` is the smoothed data at the nodes, `[states, nodes]`."""

    def __init__(self, trajectories: Sequence[Trajectory]) -> None:
        intervals = sum(len(trajectory.knots) - 1 for trajectory in trajectories)
        parts = [_Quadrature(trajectory, intervals) for trajectory in trajectories]
        self.states = torch.from_numpy(np.concatenate([part.states for part in parts]).T.copy())
        self._rates = np.concatenate([part.rates for part in parts]).T
        self._variances = np.concatenate([part.variances for part in parts]).T
        self._windows = scipy.linalg.block_diag(*(part.windows for part in parts))
        self._slopes = scipy.linalg.block_diag(*(part.slopes for part in parts))

    def __len__(self) -> int:
        return len(self._windows)

    def rows(self, state: int, monomials: Monomials, gradient: Tensor | None) -> Rows:
        """For the rate of `state`, mixed so that their errors are independent and of equal size.

        Noise enters through `x` on the left and through `f(x)` on the right, so that takes the
        `gradient` of a first guess at `f`, `[states, nodes]`. Without one, its size is guessed.
        """
        left, windows = -self._slopes, self._windows
        size = np.mean(self._rates[state] ** 2) ** 0.5
        if gradient is None:
            through = size / self.states.std(1, keepdim=True).numpy()
            covariance = (left * self._variances[state]) @ left.T
            covariance += (windows * (through**2 * self._variances).sum(0)) @ windows.T
        else:
            covariance = np.zeros((len(self), len(self)))
            for other, (slope, variance) in enumerate(
                zip(gradient.numpy(), self._variances, strict=True)
            ):
                effect = left * (other == state) - windows * slope
                covariance += (effect * variance) @ effect.T
        covariance += np.diag(1e-6 * covariance.diagonal() + 1e-200)
        factor = np.linalg.cholesky(covariance)
        targets = scipy.linalg.solve_triangular(factor, windows @ self._rates[state], lower=True)
        mixing = scipy.linalg.solve_triangular(factor, windows, lower=True)
        scale = size / np.mean(targets**2) ** 0.5  # back to the units of the rate
        return Rows(
            monomials(self.states),
            torch.from_numpy(scale * targets),
            len(self),
            torch.from_numpy(scale * mixing),
            scale**2,
        )


class _Quadrature:
    """One trajectory's nodes, and its windows times the nodes' weights, `[windows, nodes]`."""

    def __init__(self, trajectory: Trajectory, intervals: int) -> None:
        """`intervals` counts those of all trajectories, which are cut short to share the limit."""
        knots = trajectory.knots
        knots = knots[: max(9, round(len(knots) * MOST_INTERVALS / intervals))]
        stride = STRIDE if intervals >= FEWEST_INTERVALS / 2 else 1
        stride = max(stride, -(-min(intervals, MOST_INTERVALS) // MOST_WINDOWS))
        points, shares = np.polynomial.legendre.leggauss(NODES)
        widths = np.diff(knots)[:, None]
        nodes = (knots[:-1, None] + widths * (points + 1) / 2).ravel()
        weights = (widths * shares / 2).ravel()
        samples = np.diff(np.interp(knots, trajectory.times, np.arange(len(trajectory.times))))
        self.states, self.rates = trajectory.curve(nodes), trajectory.curve(nodes, 1)
        self.variances = trajectory.noise**2 / (samples[:, None] * shares / 2).reshape(-1, 1)
        edges = np.pad(np.append(knots[:-1:stride], knots[-1]), WINDOW_DEGREE, "edge")
        count = len(edges) - WINDOW_DEGREE - 1
        basis = BSpline(edges, np.eye(count)[:, 1:-1], WINDOW_DEGREE)
        self.windows, self.slopes = basis(nodes).T * weights, basis(nodes, 1).T * weights
