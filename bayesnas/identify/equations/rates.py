"""Equations for the rates of states, from the states alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sympy
import torch

from bayesnas.errors import UserError
from bayesnas.identify.equations.formulas import values_of
from bayesnas.identify.equations.monomials import Monomials
from bayesnas.identify.equations.problem import (
    FEWEST_ROWS,
    check_input,
    checked_columns,
    families_for,
)
from bayesnas.identify.equations.search import FormulaSearch, OutputFit
from bayesnas.identify.equations.settings import Equations
from bayesnas.identify.equations.trajectories import smoothed, split_by_time
from bayesnas.identify.equations.weak_form import FEWEST_INTERVALS, WeakForm

# The restarts are scored on the rows that they were fitted to, which flatters the larger ones.
STRICTNESS = 2.0
MOST_TRAJECTORIES = 40


class RateProblem:
    """The rate of the input `x` is the output `x'`. Any other input only drives the system."""

    def __init__(
        self,
        table: Mapping[str, Any],
        inputs: Sequence[str],
        outputs: Sequence[str],
        time: str,
        settings: Equations,
    ) -> None:
        if settings.space is not None:
            raise UserError("time= is for ordinary differential equations: give a PDE its rate.")
        if isinstance(inputs, str) or not len(inputs):
            raise UserError("List the states, as in 'inputs=[x,v]' time=t.")
        if time in inputs:
            raise UserError(f"{time} is the time, so leave it out of the inputs.")
        columns = checked_columns(table, inputs, [time], None)
        rates = [f"{name}'" for name in inputs]
        if isinstance(outputs, str) or not set(outputs) <= set(rates):
            raise UserError(f"With time=, drop outputs, or list some of {', '.join(rates)}.")
        self.inputs, self.outputs = list(inputs), list(outputs) or rates
        self.monomials = Monomials(inputs, settings.degree)
        times, states = columns[time], np.stack([columns[name] for name in inputs], 1)
        pieces = split_by_time(time, times)
        chosen = pieces[:: -(-len(pieces) // MOST_TRAJECTORIES)]
        for name in inputs:
            check_input(name, columns[name], self.monomials)
            if f"{name}'" in self.outputs and not any(np.ptp(columns[name][x]) for x in chosen):
                raise UserError(
                    f"{name} is constant in each trajectory: list the other rates in outputs."
                )
        knots_a_row = FEWEST_INTERVALS / sum(map(len, chosen))
        self.trajectories = [
            smoothed(times, states, rows, knots_a_row * len(rows), settings.outliers)
            for rows in chosen
        ]
        used = np.concatenate([trajectory.rows for trajectory in self.trajectories])
        self._spikes = np.setdiff1d(np.concatenate(chosen), used)
        self._weak = WeakForm(self.trajectories)
        if len(self._weak) < FEWEST_ROWS:
            raise UserError(f"{len(used)} rows are too few to find rates from: give 100 or more.")
        negative = [name for name in inputs if columns[name][used].min() < 0]
        self.families = families_for(settings, negative)

    def fit(self, output: str, search: FormulaSearch, validation: float) -> OutputFit:
        """A polynomial comes first, to show how the noise spreads to the windows.

        The windows are too few to choose by a share of them, so none is held out.
        """
        state, search = self.inputs.index(output[:-1]), replace(search, strictness=STRICTNESS)
        rows = self._weak.rows(state, self.monomials, None)
        guess = replace(search, families=[])(rows, rows).expression
        rows = self._weak.rows(state, self.monomials, self._gradient(guess))
        return OutputFit(search(rows, rows), rows, self._spikes, {})

    def _gradient(self, formula: sympy.Expr) -> torch.Tensor:
        symbols = self.monomials.symbols
        return torch.stack(
            [values_of(formula.diff(x), symbols, self._weak.states) for x in symbols]
        )
