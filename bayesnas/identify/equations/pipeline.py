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
from bayesnas.identify.equations.formulas import as_latex, as_text, expression
from bayesnas.identify.equations.problem import Problem
from bayesnas.identify.equations.restarts import Candidate, Restarts
from bayesnas.identify.equations.rows import Rows
from bayesnas.identify.equations.settings import Equations
from bayesnas.identify.settings import IdentifyCommand, TableSource


@dataclass
class Equation:
    """What was found for one output. Errors are root mean squares on the held-out rows."""

    output: str
    expression: sympy.Expr
    error: float
    unexplained: float  # the error as a share of the output's standard deviation
    stencils: dict[str, list[float]]  # of a PDE: for each field, the weights of its neighbours
    alternatives: list[tuple[int, float]]  # its size and error, then the least error of each size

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
    count = problem.features.shape[1]
    train, held_out = split(count, settings.dataset.validation, settings.seed)
    equations = {}
    for done, (name, targets) in enumerate(problem.targets.items()):
        observer.progress(done, len(problem.targets))
        rows = Rows(problem.features, targets, count)
        candidates = Restarts(
            rows.part(train),
            rows.part(held_out),
            problem.monomials,
            settings.equations,
            observer,
            torch.Generator().manual_seed(settings.seed),
        ).run(problem.families)
        best = candidates[0]
        formula = expression(best.network, problem.monomials)
        equations[name] = Equation(
            name,
            formula,
            best.error**0.5,
            best.error**0.5 / rows.spread,
            _stencils(problem, best, settings.equations.space),
            _alternatives(candidates),
        )
        _report_variances(observer, name, best, problem)
        observer.log(f"Found {name} ({done + 1} of {len(problem.targets)})")
    return equations


def split(count: int, validation: float, seed: int) -> tuple[Tensor, Tensor]:
    """The rows to fit and those to hold out, in random order."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    held = min(max(round(validation * count), 2), count - 2)
    return order[held:], order[:held]


def _alternatives(candidates: list[Candidate]) -> list[tuple[int, float]]:
    pairs = [(int(x.network.sizes()), x.error**0.5) for x in candidates if math.isfinite(x.score)]
    return [pairs[0], *sorted(dict(sorted(pairs, reverse=True)).items())]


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


def _report_variances(observer: Observer, output: str, best: Candidate, problem: Problem) -> None:
    """As the variance of a gate at 1, which is what the report's colours expect."""
    for cycle, variances in enumerate(best.variances, 1):
        values = {}
        for polynomial, monomial in variances.nonzero().tolist():
            unit, part = divmod(polynomial - 1, 3)
            place = f" (unit {unit + 1}, {'hpq'[part]})" if polynomial else ""
            tag = f"variance/{output}: {problem.monomials.symbolic(monomial)}{place}"
            values[tag] = 1 - 1 / (1 + float(variances[polynomial, monomial]))
        observer.scalars(cycle, values)
