"""States measured over time, as smooth curves with an estimate of their noise."""

from dataclasses import dataclass

import numpy as np
from scipy.interpolate import BSpline, make_lsq_spline
from scipy.ndimage import median_filter, percentile_filter

from bayesnas.errors import UserError

FEWEST_SAMPLES = 20  # of a trajectory
GAP = 20  # times the steps around it
SPIKE, LEAST_SPIKE = 10, 0.05  # times the usual step, and of a state's usual range
DEGREE = 5
FINER = 1.5  # than the knots that smooth best, since a bias does not average out as noise does
EXACT = 1e-7  # of a state's spread: more knots cannot help below this


@dataclass
class Trajectory:
    """`states` is `[samples, states]`, and `noise` has each one's standard deviation."""

    times: np.ndarray
    states: np.ndarray
    rows: np.ndarray  # of the table
    curve: BSpline
    noise: np.ndarray

    @property
    def knots(self) -> np.ndarray:
        return self.curve.t[DEGREE:-DEGREE]


def split_by_time(name: str, times: np.ndarray) -> list[np.ndarray]:
    """The rows of each trajectory. One begins wherever the time goes back, or after a long gap."""
    steps = np.diff(times)
    if len(same := np.flatnonzero(steps == 0)):
        raise UserError(
            f"Rows {same[0] + 1} and {same[0] + 2} have the same {name}: give the time more "
            "digits, or put one trajectory's rows after another's."
        )
    breaks = (steps < 0) | (steps > GAP * median_filter(abs(steps), 51, mode="mirror"))
    pieces = np.split(np.arange(len(times)), np.flatnonzero(breaks) + 1)
    usable = [rows for rows in pieces if len(rows) >= FEWEST_SAMPLES]
    if sum(map(len, usable)) <= len(times) / 2:
        raise UserError(
            f"{name} must rise without a long gap for {FEWEST_SAMPLES} rows or more in each "
            f"trajectory: sort the rows by trajectory, then by {name}."
        )
    return usable


def smoothed(
    times: np.ndarray, states: np.ndarray, rows: np.ndarray, fewest: float, despike: bool
) -> Trajectory:
    """A least-squares spline through the table's `rows`.

    Generalised cross-validation finds the number of knots that each state needs. There are at least
    `fewest` intervals between them, if the samples allow it.
    """
    rows = rows[~_spikes(states[rows])] if despike else rows
    times, states, count = times[rows], states[rows], len(rows)
    least = (EXACT * states.std(0)) ** 2

    def fit(intervals: float) -> tuple[BSpline, np.ndarray, float]:
        knots = np.quantile(times, np.linspace(0, 1, round(intervals) + 1))
        curve = make_lsq_spline(times, states, np.pad(knots, DEGREE, "edge"), DEGREE)
        spare = 1 - len(curve.c) / count
        return curve, np.square(states - curve(times)).mean(0).clip(min=least) / spare, spare

    most = max(2, count // 2 - DEGREE)
    sizes = np.unique(np.geomspace(2, most, 30).round())
    scores = [variance / spare for _, variance, spare in map(fit, sizes)]
    curve, variance, _ = fit(min(max(FINER * sizes[np.argmin(scores, 0).max()], fewest), most))
    return Trajectory(times, states, rows, curve, variance**0.5)


def _spikes(states: np.ndarray) -> np.ndarray:
    """The samples at which a state jumps far away, and back within two more."""
    jumps = abs(states - median_filter(states, (7, 1), mode="mirror"))
    steps = abs(np.diff(states, axis=0, append=states[-2:-1]))
    steps = percentile_filter(steps, 75, (21, 1), mode="mirror")
    low, high = np.quantile(states, [0.05, 0.95], axis=0)
    usual = np.maximum(steps, np.median(steps, 0))
    return (jumps > np.maximum(SPIKE * usual, LEAST_SPIKE * (high - low))).any(1)
