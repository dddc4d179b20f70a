"""The DARTS space: a normal and a reduction cell, each reading the two cells before it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bayesnas.errors import UserError
from bayesnas.models.links import Cells, Layout, Link
from bayesnas.models.operations import FactorisedReduction, Projection, apply
from bayesnas.models.spaces.base import (
    Body,
    Graph,
    Space,
    check_kinds,
    check_links,
    every_link,
    stems,
)

INPUTS = 2
KINDS = ("normal", "reduction")
USUAL_PARAMS = 3.4e6


class Darts(Space):
    nodes, supernet_cells, cells, channels = 4, 8, 20, 36
    operations = (
        *("sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5"),
        *("max_pool_3x3", "avg_pool_3x3", "skip_connect"),
    )

    def dense(self, layout: Layout, nodes: int, operations: Sequence[str]) -> Cells:
        return dict.fromkeys(KINDS, every_link(INPUTS, nodes, operations))

    def check(self, cells: Cells, layout: Layout) -> None:
        check_kinds(cells, KINDS)
        for kind, links in cells.items():
            check_links(kind, links, INPUTS)
            targets = {link.target for link in links}
            if unfed := set(range(INPUTS, max(targets, default=INPUTS) + 1)) - targets:
                raise UserError(f"cells.{kind} has no link into node {min(unfed)}")

    def body(self, cells: Cells, layout: Layout, *, searching: bool) -> Body:
        return Stack(cells, layout, affine=not searching)

    def notation(self, cells: Cells) -> dict[str, list[list[tuple[str, int]]]]:
        """For each kind of cell and inner node, the (operation, source) pairs that enter it."""
        return {
            kind: [
                [(link.operation, link.source) for link in links if link.target == node]
                for node in range(INPUTS, links[-1].target + 1)
            ]
            for kind, links in cells.items()
        }

    def usual_params(self, dense: float) -> float:
        return USUAL_PARAMS


class Cell(nn.Module):
    """The output concatenates the inner nodes."""

    def __init__(
        self,
        kind: str,
        links: Sequence[Link],
        inputs: tuple[int, int],
        channels: int,
        *,
        after_reduction: bool,
        affine: bool,
    ) -> None:
        super().__init__()
        self.nodes = range(INPUTS, links[-1].target + 1)
        self.width = channels * len(self.nodes)
        older = FactorisedReduction if after_reduction else Projection
        self.older = older(inputs[0], channels, affine)
        self.newer = Projection(inputs[1], channels, affine)
        self.edges = Graph(
            kind,
            links,
            channels,
            outputs=self.nodes,
            most=None,
            affine=affine,
            stride=lambda source: 2 if kind == "reduction" and source < INPUTS else 1,
        )

    def forward(self, older: Tensor, newer: Tensor) -> Tensor:
        values = self.edges(apply(self.older, older), apply(self.newer, newer))
        return torch.cat([values[node] for node in self.nodes], dim=1)


class Stack(Body):
    """Reductions stand at a third and two thirds of the depth; the second feeds the other head."""

    def __init__(self, cells: Cells, layout: Layout, *, affine: bool) -> None:
        super().__init__()
        channels, after_reduction = layout.channels, layout.stem == "imagenet"
        self.reductions = layout.cells // 3, 2 * layout.cells // 3
        self.width = older = channels if after_reduction else 3 * channels
        self.stem, self.second_stem = stems(layout, self.width)
        self.cells = nn.ModuleList()
        for index in range(layout.cells):
            reduces = index in self.reductions
            kind, channels = KINDS[reduces], channels * (2 if reduces else 1)
            inputs = older, self.width
            cell = Cell(
                kind, cells[kind], inputs, channels, after_reduction=after_reduction, affine=affine
            )
            self.cells.append(cell)
            older, self.width, after_reduction = self.width, cell.width, reduces
            if reduces:
                self.auxiliary_width = cell.width
        # Pools and identities add up to features with a large mean, on which SGD overshoots.
        self.last = nn.Sequential()
        if layout.last_norm:
            self.last.extend([nn.BatchNorm2d(self.width, affine=False), nn.ReLU()])

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        older = self.stem(x)
        newer = tapped = self.second_stem(older)
        for index, cell in enumerate(self.cells):
            older, newer = newer, cell(older, newer)
            tapped = newer if index == self.reductions[1] else tapped
        return self.last(newer), tapped
