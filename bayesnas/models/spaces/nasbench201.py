"""The NAS-Bench-201 space (Dong and Yang, 2020): one cell, with at most one operation an edge."""

from collections.abc import Sequence

from torch import Tensor, nn

from bayesnas.bayes.topology import Arc, Topology
from bayesnas.errors import UserError
from bayesnas.models.links import Cells, Layout, Link
from bayesnas.models.operations import Convolution, apply
from bayesnas.models.spaces.base import (
    ONE_HEAD,
    STAGES,
    Body,
    Graph,
    Space,
    check_kinds,
    check_links,
    check_stages,
    every_link,
    stems,
)

KIND = "cell"


class NasBench201(Space):
    nodes, supernet_cells, cells, channels = 3, 6, 15, 16
    operations = ("skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")
    recipe = ONE_HEAD | {"epochs": 200, "batch_size": 256, "weight_decay": 5e-4, "cutout": 0.0}

    def dense(self, layout: Layout, nodes: int, operations: Sequence[str]) -> Cells:
        return {KIND: every_link(1, nodes, operations)}

    def check(self, cells: Cells, layout: Layout) -> None:
        check_kinds(cells, [KIND])
        check_stages(layout)
        check_links(KIND, links := cells[KIND], 1)
        if not links:
            raise UserError(f"cells.{KIND} has no links")
        order = sorted(range(len(links)), key=lambda index: links[index].target)
        arcs = [Arc(links[index].source, links[index].target) for index in order]
        positions = range(len(arcs))
        if idle := set(positions) - Topology(arcs, [0], [arcs[-1].target]).useful(positions):
            raise UserError(
                f"cells.{KIND}[{order[min(idle)]}] is on no path from node 0 to the last node"
            )

    def body(self, cells: Cells, layout: Layout, *, searching: bool) -> Body:
        return StagedCells(cells[KIND], layout, affine=not searching)

    def notation(self, cells: Cells) -> str:
        names: dict[tuple[int, int], list[str]] = {}
        for link in cells[KIND]:
            names.setdefault((link.source, link.target), []).append(link.operation)
        nodes = (
            "|".join(f"{','.join(names.get((s, target), ['none']))}~{s}" for s in range(target))
            for target in range(1, cells[KIND][-1].target + 1)
        )
        return "+".join(f"|{node}|" for node in nodes)


class BenchmarkCell(nn.Module):
    def __init__(self, links: Sequence[Link], channels: int, *, affine: bool) -> None:
        super().__init__()
        self.last = links[-1].target
        self.edges = Graph(KIND, links, channels, outputs=[self.last], most=1, affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        return self.edges(x)[self.last]


class Downsampling(nn.Module):
    """A basic residual block that halves the sides and doubles the channels."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.first = Convolution(inputs, 2 * inputs, True, kernel=3, stride=2)
        self.second = Convolution(2 * inputs, 2 * inputs, True, kernel=3)
        projection = nn.Conv2d(inputs, 2 * inputs, 1, bias=False)
        self.shortcut = nn.Sequential(nn.AvgPool2d(2, ceil_mode=True), projection)

    def forward(self, x: Tensor) -> Tensor:
        return apply(self.second, apply(self.first, x)) + self.shortcut(x)


class StagedCells(Body):
    def __init__(self, links: Sequence[Link], layout: Layout, *, affine: bool) -> None:
        super().__init__()
        self.width = layout.channels
        self.layers = nn.Sequential(*stems(layout, self.width))
        for stage in range(STAGES):
            if stage:
                self.layers.append(Downsampling(self.width))
                self.width *= 2
            for _ in range(layout.cells // STAGES):
                self.layers.append(BenchmarkCell(links, self.width, affine=affine))
        self.layers.append(nn.BatchNorm2d(self.width)).append(nn.ReLU())

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return self.layers(x), None
