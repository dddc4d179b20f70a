"""From columns to equations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from bayesnas.engine.observer import Observer
from bayesnas.identify.equations.formulas import as_latex, as_text
from bayesnas.identify.equations.problem import Problem
from bayesnas.identify.equations.rates import RateProblem
from bayesnas.identify.equations.restarts import Candidate
from bayesnas.identify.equations.search import FormulaSearch, FoundFormula, root_mean_square
from bayesnas.identify.equations.settings import Equations
from bayesnas.identify.settings import IdentifyCommand, TableSource


@dataclass
class Equation:
    """What was found for one output. Errors are root mean squares on the held-out rows.

    `error` is that of `text`, with the digits that it has. For a rate that was found from the
    states alone, it is over all windows of the weak form.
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
    outputs: Sequence[str] = (),
    *,
    time: str | None = None,
    validation: float = TableSource.validation,
    seed: int = 0,
    **settings: Any,
) -> dict[str, Equation]:
    """An equation in the columns `inputs` for each of `outputs`.

    Args:
        table: columns by name, such as a dict of arrays or a pandas `DataFrame`.
        time: the column of times. The outputs are then the rates of the inputs, `x'` for `x`,
            which need not be in the table; by default, all of them.
        validation: the share of rows held out to choose among the restarts.
        settings: those of `Equations`.
    """
    command = IdentifyCommand(
        dataset=TableSource(validation=validation), seed=seed, equations=Equations(**settings)
    )
    return solve(pose(table, inputs, outputs, time, command.equations), command, Observer())


def pose(
    table: Mapping[str, Any],
    inputs: Sequence[str],
    outputs: Sequence[str],
    time: str | None,
    settings: Equations,
) -> Problem | RateProblem:
    """Refuses data that cannot work."""
    if time is None:
        return Problem.of(table, inputs, outputs, settings)
    return RateProblem(table, inputs, outputs, time, settings)


def solve(
    problem: Problem | RateProblem, settings: IdentifyCommand, observer: Observer
) -> dict[str, Equation]:
    monomials, outputs, equations = problem.monomials, problem.outputs, {}
    search = FormulaSearch(monomials, problem.families, settings.equations, settings.seed, observer)
    for done, name in enumerate(outputs):
        observer.progress(done, len(outputs))
        fit = problem.fit(name, search, settings.dataset.validation)
        error = root_mean_square(search.residuals(fit.formula.expression, fit.scored))
        equations[name] = Equation(
            name,
            fit.formula.expression,
            error,
            error / fit.scored.spread,
            fit.stencils,
            _alternatives(fit.formula.candidates, error),
            (fit.left_out + 1).tolist(),
        )
        _report_variances(observer, name, fit.formula)
        observer.log(f"Found {name} ({done + 1} of {len(outputs)})")
    return equations


def _alternatives(candidates: list[Candidate], error: float) -> list[tuple[int, float]]:
    pairs = [(int(x.network.sizes()), x.error**0.5) for x in candidates if math.isfinite(x.score)]
    return [
        (int(candidates[0].network.sizes()), error),
        *sorted(dict(sorted(pairs, reverse=True)).items()),
    ]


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
