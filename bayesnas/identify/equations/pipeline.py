"""From columns to equations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from bayesnas.engine.observer import Observer
from bayesnas.identify.equations.formulas import as_latex, as_text
from bayesnas.identify.equations.outliers import OutlierTest
from bayesnas.identify.equations.problem import Problem
from bayesnas.identify.equations.restarts import Candidate
from bayesnas.identify.equations.rows import Rows
from bayesnas.identify.equations.search import FormulaSearch, FoundFormula, root_mean_square
from bayesnas.identify.equations.settings import Equations
from bayesnas.identify.settings import IdentifyCommand, TableSource

MOST_SEARCHES = 3  # for one output, until its outliers are settled


@dataclass
class Equation:
    """What was found for one output. Errors are root mean squares on the held-out rows.

    `error` is that of `text`, with the digits that it has.
    """

    output: str
    expression: sympy.Expr
    error: float
    unexplained: float  # the error as a share of the output's standard deviation on those rows
    stencils: dict[str, list[float]]  # of a PDE: for each field, the weights of its neighbours
    alternatives: list[tuple[int, float]]  # its size and error, then the least error of each size
    outliers: list[int]  # the rows that were left out of the fit and the errors, counted from 1

    @property
    def text(self) -> str:
        return as_text(self.expression)

    @property
    def latex(self) -> str:
        return as_latex(self.output, self.expression)

    def __str__(self) -> str:
        return f"{self.output} = {self.text}"


def identify_equations(
    table: Mapping[str, Any],
    inputs: Sequence[str],
    outputs: Sequence[str],
    *,
    validation: float = TableSource.validation,
    seed: int = 0,
    **settings: Any,
) -> dict[str, Equation]:
    """An equation in the columns `inputs` for each of `outputs`.

    Args:
        table: columns by name, such as a dict of arrays or a pandas `DataFrame`.
        validation: the share of rows held out to choose among the restarts.
        settings: those of `Equations`.
    """
    command = IdentifyCommand(
        dataset=TableSource(validation=validation), seed=seed, equations=Equations(**settings)
    )
    problem = Problem.of(table, inputs, outputs, command.equations)
    return solve(problem, command, Observer())


def solve(problem: Problem, settings: IdentifyCommand, observer: Observer) -> dict[str, Equation]:
    search, equations = FormulaSearch(problem, settings.equations, settings.seed, observer), {}
    for done, (name, targets) in enumerate(problem.targets.items()):
        observer.progress(done, len(problem.targets))
        rows = Rows(problem.features, targets, len(targets))
        found, held_out, outliers = _without_outliers(search, rows, settings.dataset.validation)
        error = root_mean_square(search.residuals(found.expression, held_out))
        equations[name] = Equation(
            name,
            found.expression,
            error,
            error / held_out.spread,
            _stencils(problem, found.candidates[0], settings.equations.space),
            _alternatives(found.candidates, error),
            (problem.rows[outliers.numpy()] + 1).tolist(),
        )
        _report_variances(observer, name, found)
        observer.log(f"Found {name} ({done + 1} of {len(problem.targets)})")
    return equations


def _without_outliers(
    search: FormulaSearch, rows: Rows, validation: float
) -> tuple[FoundFormula, Rows, Tensor]:
    """The formula, the rows held out from it, and the mask of the rows that were left out.

    Each formula judges all rows anew, so a suspect that it explains comes back.
    """
    train, held = split(rows.count, validation, search.seed)
    monomials, settings = search.problem.monomials, search.settings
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


def split(count: int, validation: float, seed: int) -> tuple[Tensor, Tensor]:
    """The rows to fit and those to hold out, in random order."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    held = min(max(round(validation * count), 2), count - 2)
    return order[held:], order[:held]


def _alternatives(candidates: list[Candidate], error: float) -> list[tuple[int, float]]:
    pairs = [(int(x.network.sizes()), x.error**0.5) for x in candidates if math.isfinite(x.score)]
    return [
        (int(candidates[0].network.sizes()), error),
        *sorted(dict(sorted(pairs, reverse=True)).items()),
    ]


def _stencils(problem: Problem, best: Candidate, space: str | None) -> dict[str, list[float]]:
    """From the terms that are a derivative times a constant."""
    if problem.grid is None or space is None:
        return {}
    names = [symbol.name for symbol in problem.monomials.symbols]
    linear = dict(zip(names, best.network.weight[0, 0, 1:].tolist(), strict=False))
    orders = {field: problem.grid.names(field, space) for field in names}
    return {
        field: (np.array([linear[name] for name in own]) @ problem.grid.differences).tolist()
        for field, own in orders.items()
        if set(own) <= set(names)
    }


def _report_variances(observer: Observer, output: str, found: FoundFormula) -> None:
    """As the variance of a gate at 1, which is what the report's colours expect."""
    for cycle, variances in enumerate(found.candidates[0].variances, 1):
        values = {}
        for polynomial, monomial in variances.nonzero().tolist():
            unit, part = divmod(polynomial - 1, 3)
            place = f" (unit {unit + 1}, {'hpq'[part]})" if polynomial else ""
            tag = f"variance/{output}: {found.monomials.symbolic(monomial)}{place}"
            values[tag] = 1 - 1 / (1 + float(variances[polynomial, monomial]))
        observer.scalars(cycle, values)
