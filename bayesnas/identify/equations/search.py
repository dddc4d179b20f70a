"""The formula for one output: the best of its restarts, as it will be printed."""

from dataclasses import dataclass, replace

import numpy as np
import sympy
import torch
from torch import Tensor

from bayesnas.engine.observer import Observer
from bayesnas.identify.equations.formulas import DIGITS, MOST_DIGITS, expression, values_of
from bayesnas.identify.equations.monomials import Monomials
from bayesnas.identify.equations.restarts import Candidate, Restarts
from bayesnas.identify.equations.rows import Rows
from bayesnas.identify.equations.settings import Equations

ROUNDING = 0.1  # what printing may change, as a share of the fit's error or of the tolerated one


@dataclass
class FoundFormula:
    expression: sympy.Expr
    candidates: list[Candidate]  # the first is the one that is printed
    monomials: Monomials  # that their weights are of


@dataclass
class OutputFit:
    formula: FoundFormula
    scored: Rows  # that its error is measured on
    left_out: np.ndarray  # rows of the table
    stencils: dict[str, list[float]]


@dataclass
class FormulaSearch:
    monomials: Monomials
    families: list[list[str]]  # the operations of each batch of restarts
    settings: Equations
    seed: int
    observer: Observer
    strictness: float = 1.0

    def __call__(self, train: Rows, held_out: Rows) -> FoundFormula:
        """Inputs far from zero are also tried from a round origin among their values.

        Their plain powers are so alike that a fit cannot tell them apart, but a law of nature may
        still be shortest in them.
        """
        plain, families = self.monomials, self.families
        inputs = plain.inputs_of(train.features)
        searches = [(self._restarts(train, held_out, plain).run(families), plain)]
        if (centred := plain.centred(inputs)) is not None:
            moved = [
                replace(rows, features=centred(plain.inputs_of(rows.features)))
                for rows in (train, held_out)
            ]
            signed = [family for family in families if family != ["hill"]]
            searches.append((self._restarts(moved[0], moved[1], centred).run(signed), centred))
        candidates, monomials = min(searches, key=lambda search: search[0][0].score)
        return FoundFormula(
            self._rounded(candidates[0], monomials, inputs, train), candidates, monomials
        )

    def residuals(self, formula: sympy.Expr, rows: Rows) -> Tensor:
        inputs = self.monomials.inputs_of(rows.features)
        return rows.targets - rows.mixed(values_of(formula, self.monomials.symbols, inputs))

    def _restarts(self, train: Rows, held_out: Rows, monomials: Monomials) -> Restarts:
        generator = torch.Generator().manual_seed(self.seed)
        return Restarts(
            train, held_out, monomials, self.settings, self.observer, generator, self.strictness
        )

    def _rounded(
        self, best: Candidate, monomials: Monomials, inputs: Tensor, train: Rows
    ) -> sympy.Expr:
        """With as few digits as keep the fit. Terms that nearly cancel need many."""
        exact = train.targets - train.mixed(best.network(monomials(inputs))[0])
        allowed = ROUNDING * max(root_mean_square(exact), self.settings.tolerance * train.spread)
        for digits in range(DIGITS, MOST_DIGITS + 1):
            formula = expression(best.network, monomials, digits)
            if root_mean_square(self.residuals(formula, train) - exact) <= allowed:
                break
        return formula


def root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
