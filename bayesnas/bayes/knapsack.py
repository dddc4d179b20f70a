"""The best options within some limits, for decisions that are independent or lie in one another.

Taking the best group that still fits, one after another, cannot trade one decision's option for
two cheaper ones elsewhere, and so leaves room unused. This keeps every partial selection that no
other beats in both merit and cost.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MOST_SELECTIONS = 128  # that are kept at a time; beyond that they are thinned evenly by cost


class Decision(NamedTuple):
    """Of its `options`, from `least` to `most` stay, unless it lies in a `parent` that goes."""

    options: Sequence[int]
    least: int
    most: int
    parent: int | None = None


class _Selection(NamedTuple):
    merit: float
    costs: np.ndarray
    options: tuple[int, ...]


def best_selection(
    decisions: Sequence[Decision], merits: Sequence[float], costs: np.ndarray, room: np.ndarray
) -> set[int] | None:
    """`costs` is `[option, limit]` and never negative. None if nothing fits the `room`."""
    nothing = _Selection(0.0, np.zeros(len(room)), ())

    def joined(first: list[_Selection], second: list[_Selection]) -> list[_Selection]:
        return [
            _Selection(a.merit + b.merit, a.costs + b.costs, a.options + b.options)
            for a in first
            for b in second
        ]

    def within(parent: int | None, start: _Selection) -> list[_Selection]:
        found = [start]
        for decision in decisions:
            if decision.parent == parent:
                found = _unbeaten(joined(found, decided(decision)), room)
        return found

    def decided(decision: Decision) -> list[_Selection]:
        by_count: list[list[_Selection]] = [[nothing], *([] for _ in range(decision.most))]
        for option in decision.options:
            own = within(option, _Selection(merits[option], costs[option], (option,)))
            for count in range(decision.most, 0, -1):
                by_count[count] = _unbeaten(
                    by_count[count] + joined(by_count[count - 1], own), room
                )
        return _unbeaten([x for some in by_count[decision.least :] for x in some], room)

    best = max(within(None, nothing), key=lambda selection: selection.merit, default=None)
    return best and set(best.options)


def _unbeaten(selections: list[_Selection], room: np.ndarray) -> list[_Selection]:
    """Those that fit, the cheapest first."""
    fitting = [selection for selection in selections if (selection.costs <= room).all()]
    fitting.sort(key=lambda x: ((x.costs / np.maximum(room, 1e-30)).sum(), -x.merit))
    kept: list[_Selection] = []
    rows = np.empty((len(fitting), 1 + len(room)))
    for selection in fitting:
        rows[len(kept)] = -selection.merit, *selection.costs
        if not (rows[: len(kept)] <= rows[len(kept)]).all(1).any():
            kept.append(selection)
    places = np.linspace(0, len(kept) - 1, min(len(kept), MOST_SELECTIONS)).round()
    return [kept[int(place)] for place in places]
