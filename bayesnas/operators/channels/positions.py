"""Which positions along the axes of a network's tensors must stay or go together."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
"""One id for each position along an axis."""

_FREE = np.iinfo(np.int64).max
_ENOUGH_CHOICE = 4


class Ties:
    """A union-find over ids, in which a class can be fixed (never cut) for a reason."""

    def __init__(self) -> None:
        self.size = 0
        self._parent = np.arange(0)
        self._reason = np.full(0, _FREE)
        self._reasons: list[str] = []
        self._grids: list[tuple[Ids, Sequence[Ids], str]] = []

    def new(self, count: int) -> Ids:
        self.size += count
        if self.size > len(self._parent):
            added = np.arange(len(self._parent), 2 * self.size)
            self._parent = np.concatenate([self._parent, added])
            self._reason = np.concatenate([self._reason, np.full(len(added), _FREE)])
        return np.arange(self.size - count, self.size)

    def classes(self, ids: Ids) -> Ids:
        roots = self._parent[ids]
        while ((above := self._parent[roots]) != roots).any():
            roots = above
        self._parent[ids] = roots
        return roots

    def tie(self, first: Ids, second: Ids) -> None:
        """Join the two axes position by position."""
        before = np.concatenate([self.classes(first), self.classes(second)])
        while ((a := self.classes(first)) != (b := self.classes(second))).any():
            np.minimum.at(self._parent, np.maximum(a, b), np.minimum(a, b))
        np.minimum.at(self._reason, self.classes(before), self._reason[before])

    def fix(self, axes: Sequence[Ids], reason: str) -> None:
        """Forbid cutting `axes`. A class remembers the first reason that it was given."""
        for ids in axes:
            np.minimum.at(self._reason, self.classes(ids), len(self._reasons))
        self._reasons.append(reason)

    def free(self, ids: Ids) -> NDArray[np.bool_]:
        return self._reason[self.classes(ids)] == _FREE

    def reason(self, ids: Ids) -> str:
        """Why the first fixed class among `ids` is fixed."""
        return self._reasons[self._reason[self.classes(ids)].min()]

    def grid(self, flat: Ids, factors: Sequence[Ids], where: str) -> None:
        """Say that `flat` is `factors` flattened: channels by pixels, or heads by their width.

        Cutting must leave a full grid, so `settle` lets only one factor shrink.
        """
        if len(factors) == 1:
            self.tie(flat, factors[0])
        else:
            self._grids.append((flat, factors, where))

    def settle(self) -> None:
        """Pick the factor of every grid, those that leave no choice first."""
        while self._grids:
            undecided = []
            for grid in self._grids:
                if len(options := self._options(*grid[:2])) > 1:
                    undecided.append(grid)
                else:
                    self._choose(*grid, options)
            if len(undecided) == len(self._grids):
                grid = undecided.pop(0)
                self._choose(*grid, self._options(*grid[:2]))
            self._grids = undecided

    def _options(self, flat: Ids, factors: Sequence[Ids]) -> list[int]:
        if not self.free(flat).any():
            return []
        return [i for i, ids in enumerate(factors) if len(ids) > 1 and self.free(ids).any()]

    def _choose(self, flat: Ids, factors: Sequence[Ids], where: str, options: list[int]) -> None:
        if not options:
            known = [ids for ids in (flat, *factors) if len(ids) > 1 and not self.free(ids).all()]
            self.fix([flat, *factors], self.reason(known[0]) if known else where)
            return
        # Whole groups and heads run faster than thin ones, unless there are too few to pick from.
        chosen = max(options, key=lambda i: min(len(factors[i]), _ENOUGH_CHOICE))
        sizes = [len(ids) for ids in factors]
        inner, outer = prod(sizes[chosen + 1 :]), prod(sizes[:chosen])
        self.tie(flat, np.tile(factors[chosen].repeat(inner), outer))
        self.fix([ids for i, ids in enumerate(factors) if i != chosen], where)
