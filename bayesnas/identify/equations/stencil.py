"""A learned stencil for a PDE in one dimension.

Every stencil whose weights sum to zero is one combination of the central differences of orders 1
to `points - 1`. The network learns it in that basis, where a sparse stencil reads as derivatives.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bayesnas.errors import UserError

UNEVENNESS = 0.01  # of the spacing, for positions that were rounded


@dataclass
class Grid:
    """The rows of a table that holds one snapshot after another, each in order of position."""

    differences: np.ndarray  # `[orders, points]`: the stencil of each derivative
    inner: np.ndarray  # the rows that have all their neighbours

    @staticmethod
    def of(name: str, positions: np.ndarray, points: int) -> "Grid":
        steps = np.diff(positions)
        rising = steps[steps > 0]
        if len(rising) <= len(steps) / 2:
            raise UserError(f"{name} must rise along the rows: sort by time, then by {name}.")
        usual = np.median(rising)
        if len(odd := np.flatnonzero((steps >= 0) & (abs(steps - usual) > UNEVENNESS * usual))):
            raise UserError(
                f"{name} steps by {usual:.6g}, but by {steps[odd[0]]:.6g} after row {odd[0] + 1}: "
                "a stencil needs an even grid."
            )
        if len(steps) < points:
            raise UserError(f"A stencil of {points} points needs more than {len(positions)} rows.")
        inner = np.flatnonzero(sliding_window_view(steps > 0, points - 1).all(1)) + points // 2
        offsets = np.arange(points) - points // 2
        taylor = [offsets**order / math.factorial(order) for order in range(points)]
        spacings = rising.mean() ** np.arange(points)[:, None]
        return Grid((np.linalg.inv(np.transpose(taylor)) / spacings)[1:], inner)

    def derivatives(self, field: np.ndarray) -> np.ndarray:
        """`[orders, inner rows]`"""
        points = self.differences.shape[1]
        return self.differences @ sliding_window_view(field, points)[self.inner - points // 2].T

    def names(self, field: str, space: str) -> list[str]:
        return [f"{field}_{space * order}" for order in range(1, 1 + len(self.differences))]
