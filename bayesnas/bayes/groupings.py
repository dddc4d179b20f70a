"""Priors on a network's weights: the groupings of the source's Table 6.3."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bayesnas.bayes import updates
from bayesnas.bayes.groups import Groups
from bayesnas.bayes.priors import Prior

FILTERS, CHANNELS, ROWS, COLUMNS = range(4)
# The axes of a convolution's weight that one group spans. Two sets of them are a fused prior.
SPANS: dict[str, list[tuple[int, ...]]] = {
    "single": [()],
    "shape": [(FILTERS,)],
    "row": [(FILTERS, COLUMNS)],
    "column": [(FILTERS, ROWS)],
    "row_and_column": [(FILTERS, COLUMNS), (FILTERS, ROWS)],
    "channel": [(FILTERS, ROWS, COLUMNS)],
    "group_shape": [(FILTERS, CHANNELS)],
    "group_row": [(FILTERS, CHANNELS, COLUMNS)],
    "group_column": [(FILTERS, CHANNELS, ROWS)],
    "group_row_and_column": [(FILTERS, CHANNELS, COLUMNS), (FILTERS, CHANNELS, ROWS)],
    "filter": [(CHANNELS, ROWS, COLUMNS)],
}
# A linear layer's rows and columns are those of its matrix.
MATRIX_SPANS: dict[str, list[tuple[int, ...]]] = {
    "single": [()],
    "row": [(CHANNELS,)],
    "column": [(FILTERS,)],
    "row_and_column": [(CHANNELS,), (FILTERS,)],
}


class WeightPrior(Prior):
    """Independent priors on several weights, which lie end to end in one vector."""

    def __init__(
        self, shapes: Sequence[torch.Size], names: Sequence[Sequence[str]], threshold: float
    ) -> None:
        """`names` has the groupings of each weight; several are fused."""
        self.shapes = [_with_four_axes(shape) for shape in shapes]
        spans = [
            dict.fromkeys(
                axes for name in own for axes in (SPANS if len(shape) > 2 else MATRIX_SPANS)[name]
            )
            for shape, own in zip(shapes, names, strict=True)
        ]
        owned = [(owner, axes) for owner, own in enumerate(spans) for axes in own]
        super().__init__(*(Groups.spanning(self.shapes[owner], axes) for owner, axes in owned))
        self.owners, self.threshold = [owner for owner, _ in owned], threshold

    def parts(self, values: Tensor) -> list[Tensor]:
        weights = values.split([shape.numel() for shape in self.shapes])
        return [weights[owner].view(self.shapes[owner]) for owner in self.owners]

    def element_variance(self, switch: Tensor | None = None) -> Tensor:
        variances = self._by_weight(self.spread(self.variance(switch)))
        fused = [updates.in_series(*own) for own in variances]
        return torch.cat([v.expand(s).flatten() for v, s in zip(fused, self.shapes, strict=True)])

    def groups_of_weights(self) -> list[Tensor]:
        """The numbers of each weight's groups."""
        numbers = torch.arange(len(self.alive)).split(self.counts)
        return [torch.cat(own) for own in self._by_weight(numbers)]

    def skeleton(self, worst_first: Tensor) -> Tensor:
        """The best group of each grouping, so that no layer falls silent."""
        rank = torch.full_like(self.alive, -1, dtype=torch.long)
        rank[worst_first] = torch.arange(len(worst_first))
        return torch.cat([own == own.max() for own in rank.split(self.counts)]) & self.alive

    def _by_weight(self, values: Sequence[Tensor]) -> list[list[Tensor]]:
        lists: list[list[Tensor]] = [[] for _ in self.shapes]
        for owner, value in zip(self.owners, values, strict=True):
            lists[owner].append(value)
        return lists


def _with_four_axes(shape: torch.Size) -> torch.Size:
    """A 1-D kernel is one row. A 3-D kernel's planes lie one under another."""
    return torch.Size([*shape[:2], shape[2:-1].numel(), shape[2:][-1:].numel()])
