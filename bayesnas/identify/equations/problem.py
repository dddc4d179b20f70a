"""The user's columns, checked, and with a PDE's derivatives added."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesnas.errors import UserError
from bayesnas.identify.equations.monomials import Monomials
from bayesnas.identify.equations.outliers import search_without_outliers
from bayesnas.identify.equations.rows import Rows
from bayesnas.identify.equations.search import FormulaSearch, OutputFit
from bayesnas.identify.equations.settings import Equations
from bayesnas.identify.equations.stencil import Grid

FEWEST_ROWS = 20
MOST_VALUES = 50_000_000  # rows times monomials
LARGEST = 1e60  # of a monomial or an output; its inverse is the smallest


@dataclass
class Problem:
    monomials: Monomials
    features: Tensor  # `[monomials, rows]`
    targets: dict[str, Tensor]
    families: list[list[str]]  # the operations of each batch of restarts
    grid: Grid | None
    rows: np.ndarray  # of the table

    @staticmethod
    def of(
        table: Mapping[str, Any], inputs: Sequence[str], outputs: Sequence[str], settings: Equations
    ) -> "Problem":
        columns = checked_columns(table, inputs, outputs, settings.space)
        given = {name: columns[name] for name in inputs}
        rows, grid = np.arange(len(columns[outputs[0]])), None
        if settings.space is not None:
            grid = Grid.of(settings.space, columns[settings.space], settings.stencil)
            rows, given = grid.inner, _with_derivatives(given, grid, settings.space)
        monomials = Monomials(list(given), settings.degree, len(given) - len(inputs))
        if len(rows) < FEWEST_ROWS:
            raise UserError(f"There are {len(rows)} usable rows, and {FEWEST_ROWS} are needed.")
        if len(rows) > (most := MOST_VALUES // len(monomials)):
            raise UserError(
                f"There are {len(rows):,} rows, and the limit for {len(monomials)} terms is "
                f"{most:,}: drop rows, or lower equations.degree."
            )
        for name in inputs:
            check_input(name, given[name], monomials)
        for name in outputs:
            _check_size(name, columns[name], LARGEST**0.5)
        features = monomials(torch.tensor(np.stack(list(given.values()))))
        targets = {name: torch.tensor(columns[name][rows]) for name in outputs}
        negative = [name for name in inputs if given[name].min() < 0]
        return Problem(monomials, features, targets, families_for(settings, negative), grid, rows)

    @property
    def outputs(self) -> list[str]:
        return list(self.targets)

    def fit(self, output: str, search: FormulaSearch, validation: float) -> OutputFit:
        rows = Rows(self.features, self.targets[output], len(self.rows))
        found, held_out, left_out = search_without_outliers(search, rows, validation)
        stencils = self._stencils(found.candidates[0].network.weight[0, 0], search.settings.space)
        return OutputFit(found, held_out, self.rows[left_out.numpy()], stencils)

    def _stencils(self, polynomial: Tensor, space: str | None) -> dict[str, list[float]]:
        """From the terms that are a derivative times a constant."""
        if self.grid is None or space is None:
            return {}
        names = [symbol.name for symbol in self.monomials.symbols]
        linear = dict(zip(names, polynomial[1:].tolist(), strict=False))
        orders = {field: self.grid.names(field, space) for field in names}
        return {
            field: (np.array([linear[name] for name in own]) @ self.grid.differences).tolist()
            for field, own in orders.items()
            if set(own) <= set(names)
        }


def checked_columns(
    table: Mapping[str, Any], inputs: Sequence[str], outputs: Sequence[str], space: str | None
) -> dict[str, np.ndarray]:
    if isinstance(inputs, str) or isinstance(outputs, str) or not len(inputs) or not len(outputs):
        raise UserError("Give lists of columns, as in 'inputs=[x,y]' 'outputs=[dx,dy]'.")
    names, columns = [*inputs, *outputs], {}
    for name in names if space is None else [*names, space]:
        if not isinstance(name, str):
            raise UserError(f"A column's name must be text, and {name!r} is not.")
        if names.count(name) > 1:
            raise UserError(f"The column {name} is named twice in inputs and outputs.")
        if name not in table:
            raise UserError(f"There is no column {name}, only {', '.join(map(str, table))}.")
        values = np.asarray(table[name])
        if values.dtype.kind not in "biuf" or values.ndim != 1:
            raise UserError(f"The column {name} is not a vector of real numbers.")
        if len(bad := np.flatnonzero(~np.isfinite(values))):
            raise UserError(f"Row {bad[0] + 1} of {name} is {values[bad[0]]}, which is not finite.")
        if len(values) != len(table[names[0]]):
            raise UserError(
                f"{name} has {len(values)} rows, and {names[0]} has {len(table[names[0]])}."
            )
        columns[name] = values.astype(float)
    return columns


def _with_derivatives(
    inputs: dict[str, np.ndarray], grid: Grid, space: str
) -> dict[str, np.ndarray]:
    extended = {name: values[grid.inner] for name, values in inputs.items()}
    for field in [name for name in inputs if name != space]:
        for name, values in zip(
            grid.names(field, space), grid.derivatives(inputs[field]), strict=True
        ):
            if name in extended:
                raise UserError(f"The stencil makes {name} itself: leave it out of the inputs.")
            extended[name] = values
    return extended


def check_input(name: str, values: np.ndarray, monomials: Monomials) -> None:
    _check_size(name, values, LARGEST ** (1 / int(monomials.degrees.max())))
    if np.ptp(values) == 0:
        raise UserError(f"The input {name} never changes: leave it out.")


def _check_size(name: str, values: np.ndarray, largest: float) -> None:
    if (size := abs(values).max()) and not 1 / largest < size < largest:
        raise UserError(f"The column {name} has values of size {size:.1e}: rescale it towards 1.")


def families_for(settings: Equations, negative: list[str]) -> list[list[str]]:
    if settings.model == "hill":
        if negative:
            raise UserError(
                f"A Hill function needs concentrations, but {negative[0]} goes below 0."
            )
        return [["hill"]]
    if not settings.operations:
        return []
    hill = settings.model == "auto" and not negative
    return [["hill"], settings.operations] if hill else [settings.operations]
