"""The tree cell (after Cai et al., 2018) in a PyramidNet. Every block is searched on its own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bayesnas.errors import UserError
from bayesnas.models.choice import Choice, Edge, mix
from bayesnas.models.links import Cells, Layout, Link, decision_name
from bayesnas.models.operations import (
    Convolution,
    Normalised,
    Operation,
    Pool,
    Projection,
    State,
    depthwise,
)
from bayesnas.models.spaces.base import (
    ONE_HEAD,
    STAGES,
    Body,
    Space,
    check_kinds,
    check_stages,
    stems,
)

TREE = (
    Link("group_conv_3x3", 0, 1),
    Link("conv_1x1", 1, 2),
    Link("avg_pool_3x3", 2, 3),
    Link("sep_conv_7x7", 2, 4),
    Link("max_pool_3x3", 1, 5),
    Link("sep_conv_3x3", 5, 6),
    Link("sep_conv_5x5", 5, 7),
    Link("group_conv_3x3", 0, 8),
    Link("sep_conv_5x5", 8, 9),
    Link("sep_conv_5x5", 9, 10),
    Link("avg_pool_3x3", 9, 11),
    Link("avg_pool_3x3", 9, 12),
    Link("sep_conv_3x3", 8, 13),
    Link("avg_pool_3x3", 13, 14),
    Link("sep_conv_3x3", 13, 15),
)
CHILDREN = {
    node: [link.target for link in TREE if link.source == node] for node in range(len(TREE) + 1)
}
SPLIT = 2  # this node's children take half its channels each; the other nodes' are averaged
MERGED = len(TREE) + 1  # where all paths end
GROWTH = 84 / 16  # the channels gained over the whole depth, for each one at the start
USUAL_PARAMS, USUAL_SHARE = 3.4e6, 0.6


class Tree(Space):
    nodes, supernet_cells, cells, channels = len(TREE), 54, 54, 16
    operations = tuple(dict.fromkeys(link.operation for link in TREE))
    proxy = False
    recipe = ONE_HEAD | {"batch_size": 64}

    def dense(self, layout: Layout, nodes: int, operations: Sequence[str]) -> Cells:
        if (nodes, tuple(operations)) != (self.nodes, self.operations):
            raise UserError("The tree cell is fixed: drop space.nodes and space.operations.")
        return dict.fromkeys(_block_names(layout), TREE)

    def check(self, cells: Cells, layout: Layout) -> None:
        check_stages(layout)
        if len(cells) != layout.cells:
            raise UserError(
                f"network.cells is {layout.cells}, but {len(cells)} tree cells were searched, "
                "each for its own place"
            )
        check_kinds(cells, _block_names(layout))
        for kind, links in cells.items():
            targets, sources = [link.target for link in links], {link.source for link in links}
            for index, link in enumerate(links):
                where = f"cells.{kind}[{index}]"
                if Link(link.operation, link.source, link.target) not in TREE:
                    raise UserError(f"{where} is not an edge of the tree cell")
                if link.target in targets[:index]:
                    raise UserError(f"{where} repeats an earlier link")
                orphan = link.source and link.source not in targets
                if orphan or (CHILDREN[link.target] and link.target not in sources):
                    raise UserError(f"{where} is on no path from the root to a leaf")

    def body(self, cells: Cells, layout: Layout, *, searching: bool) -> Body:
        return Pyramid(cells, layout)

    def notation(self, cells: Cells) -> dict[str, list[str]]:
        """Each block's paths from the root to a leaf."""

        def path(node: int) -> str:
            link = TREE[node - 1]
            return f"{path(link.source)} > {link.operation}" if link.source else link.operation

        return {
            kind: [path(link.target) for link in links if not CHILDREN[link.target]]
            for kind, links in cells.items()
        }

    def usual_params(self, dense: float) -> float:
        return min(USUAL_PARAMS, USUAL_SHARE * dense)


def _block_names(layout: Layout) -> list[str]:
    return [f"block{number}" for number in range(1, layout.cells + 1)]


def _operation(name: str, channels: int, stride: int) -> Operation:
    if "pool" in name:
        return Pool(channels, 1, True, kind=name.partition("_")[0])
    if name == "group_conv_3x3":
        return Normalised(
            channels, Convolution(channels, channels, None, kernel=3, stride=stride, groups=2)
        )
    spatial = None if name == "conv_1x1" else depthwise(channels, int(name[-1]))
    return Normalised(channels, Projection(channels, channels, None, spatial))


class Block(nn.Module):
    """A bottleneck. Its two 1x1 convolutions are edges too, so they go with the last path."""

    def __init__(
        self, kind: str, links: Sequence[Link], inputs: int, channels: int, stride: int
    ) -> None:
        super().__init__()
        self.stride, self.gained = stride, 4 * channels - inputs
        self.edges: Any = nn.ModuleDict()
        if not links:
            return
        choice = partial(Choice, optional=True)
        squeeze = Normalised(inputs, Convolution(inputs, channels, None, kernel=1, relu=False))
        self.edges["squeeze"] = choice(
            {"conv": squeeze}, name=f"{kind}/squeeze", edge=Edge(kind, -1, 0, False)
        )
        for link in links:
            width = channels // 2 if link.source == SPLIT else channels
            self.edges[str(link.target)] = choice(
                {link.operation: _operation(link.operation, width, stride)},
                name=decision_name(kind, link.source, link.target),
                edge=Edge(
                    kind, link.source, link.target if CHILDREN[link.target] else MERGED, False
                ),
            )
        expand = Normalised(channels, Projection(channels, 4 * channels, True))
        last = Edge(kind, MERGED, MERGED + 1, True)
        self.edges["expand"] = choice({"conv": expand}, name=f"{kind}/expand", edge=last)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.stride == 1 else functional.avg_pool2d(x, 2, ceil_mode=True)
        if self.gained:
            shortcut = functional.pad(shortcut, (0, 0, 0, 0, 0, self.gained))
        if not self._has("squeeze"):
            return shortcut
        return self.edges["expand"](self._below(0, self.edges["squeeze"](x))) + shortcut

    def _has(self, edge: str) -> bool:
        return edge in self.edges and len(self.edges[edge].candidates) > 0

    def _below(self, node: int, x: Tensor) -> Tensor:
        live = {c: self.edges[str(c)] for c in CHILDREN[node] if self._has(str(c))}
        if node == SPLIT:
            halves = zip(CHILDREN[node], x.chunk(2, dim=1), strict=True)
            return torch.cat(
                [live[c](h) if c in live else torch.zeros_like(h) for c, h in halves], 1
            )
        if CHILDREN[CHILDREN[node][0]]:
            first, *others = (self._below(child, choice(x)) for child, choice in live.items())
            total = sum(others, first)
        else:
            state = State(x)
            total = mix([(choice, state) for choice in live.values()])
        return total / len(live) if len(live) > 1 else total


class Pyramid(Body):
    def __init__(self, cells: Cells, layout: Layout) -> None:
        super().__init__()
        self.width = layout.channels
        self.layers = nn.Sequential(*stems(layout, self.width))
        for index, kind in enumerate(_block_names(layout)):
            channels = round(layout.channels * (1 + GROWTH * (index + 1) / layout.cells)) // 2 * 2
            stride = 2 if index and index % (layout.cells // STAGES) == 0 else 1
            self.layers.append(Block(kind, cells[kind], self.width, channels, stride))
            self.width = 4 * channels
        self.layers.append(nn.BatchNorm2d(self.width)).append(nn.ReLU())

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return self.layers(x), None
