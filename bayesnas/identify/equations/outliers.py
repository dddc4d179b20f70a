"""Rows that no smooth function of the inputs explains, such as a logger's 9999.

Least squares lets one such row outweigh all the others.
"""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from bayesnas.identify.equations.monomials import Monomials
from bayesnas.identify.equations.rows import Rows, split
from bayesnas.identify.equations.search import FormulaSearch, FoundFormula

FAR = 10.0  # times the usual error, or the usual range of an input
LEAST_ERROR = 1e-3  # of the output's usual range; in exact data, a slight error is no outlier
NEIGHBOURS = 10
MOST_SHARE = 0.1  # of the rows. If more are far off, that is what the noise is like
MOST_SEARCHES = 3  # for one output, until its outliers are settled
SCREEN_ROWS, SCREEN_STEPS, ROWS_A_TERM = 2000, 20, 5
MEDIAN_TO_DEVIATION = 1.4826  # of a normal distribution's absolute values


def search_without_outliers(
    search: FormulaSearch, rows: Rows, validation: float
) -> tuple[FoundFormula, Rows, Tensor]:
    """The formula, the rows held out from it, and the mask of the rows that were left out.

    Each formula judges all rows anew, so a suspect that it explains comes back.
    """
    train, held = split(rows.count, validation, search.seed)
    monomials, settings = search.monomials, search.settings
    left_out = torch.zeros(rows.count, dtype=torch.bool)
    if not settings.outliers:
        return search(rows.part(train), rows.part(held)), rows.part(held), left_out
    test = OutlierTest(monomials.inputs_of(rows.features), rows.targets, train, settings.tolerance)
    outliers = test.suspects(monomials)
    for _ in range(MOST_SEARCHES):
        left_out = outliers & ((~outliers[held]).sum() >= 2)
        held_out = rows.part(held[~left_out[held]])
        found = search(rows.part(train[~left_out[train]]), held_out)
        if (outliers := test(search.residuals(found.expression, rows))).equal(left_out):
            break
    return found, held_out, left_out


class OutlierTest:
    """What is usual is measured on the rows `train` alone."""

    def __init__(self, inputs: Tensor, targets: Tensor, train: Tensor, tolerance: float) -> None:
        """`inputs` is `[inputs, rows]`, and `train` is in random order."""
        self._inputs, self._targets = _standardised(inputs, train), targets
        self._train = train
        self._least = max(tolerance, LEAST_ERROR) * float(_usual_range(targets[None, train]))

    def suspects(self, monomials: Monomials) -> Tensor:
        """Before there is an equation: rows with a wild input, or far from a robust polynomial."""
        wild = (self._inputs.abs() > FAR).any(0)
        wild &= wild.sum() <= MOST_SHARE * len(wild)
        rows = self._train[~wild[self._train]][:SCREEN_ROWS]
        features = monomials(self._inputs)[: max(1, len(rows) // ROWS_A_TERM)].T.numpy()
        targets = (self._targets - self._targets[rows].median()).numpy()
        known, wanted = features[rows], targets[rows]
        errors = wanted
        for _ in range(SCREEN_STEPS):  # towards the least absolute errors
            floor = max(np.median(abs(errors)), self._least, 1e-100)
            root = (floor / abs(errors).clip(min=floor)) ** 0.5
            weights = np.linalg.lstsq(known * root[:, None], wanted * root)[0]
            errors = wanted - known @ weights
        return wild | self(torch.from_numpy(targets - features @ weights))

    def __call__(self, residuals: Tensor) -> Tensor:
        """The rows whose error is far above the usual one, and above their neighbours'.

        A peak that the equation misses, or noise that grows with the signal, shows in the
        neighbours too.
        """
        sizes = residuals.abs().nan_to_num(torch.inf, torch.inf)
        usual = max(MEDIAN_TO_DEVIATION * float(sizes[self._train].median()), self._least)
        far = sizes > FAR * usual
        if not 0 < far.sum() <= MOST_SHARE * len(far):
            return torch.zeros_like(far)
        tree = KDTree(self._inputs[:, self._train].T)
        _, nearest = tree.query(self._inputs[:, far].T, min(NEIGHBOURS, len(self._train)))
        nearby = MEDIAN_TO_DEVIATION * sizes[self._train[nearest]].median(1).values
        return far.masked_scatter(far, sizes[far] > FAR * nearby)


def _usual_range(values: Tensor) -> Tensor:
    """Of each row of `values`, without its extremes, unless only they differ."""
    low, high = torch.from_numpy(np.quantile(values, [0.05, 0.95], axis=1, method="nearest"))
    return (high - low).where(high > low, values.amax(1) - values.amin(1))


def _standardised(inputs: Tensor, train: Tensor) -> Tensor:
    middle, ranges = inputs[:, train].median(1).values, _usual_range(inputs[:, train])
    return (inputs - middle[:, None]) / ranges.where(ranges > 0, 1)[:, None]
