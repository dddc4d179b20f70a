"""Networks stacked from a normal and a reduction cell, as in DARTS."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from bayesnas.kernels.gated_sum import gated_sum
from bayesnas.models.architecture import INPUTS, Architecture, Link
from bayesnas.models.operations import (
    OPERATIONS,
    FactorisedReduction,
    Identity,
    Projection,
    State,
    apply,
)


class Cell(nn.Module):
    """Each inner node sums the links that enter it; the output concatenates those nodes."""

    def __init__(
        self,
        links: Sequence[Link],
        inputs: tuple[int, int],
        channels: int,
        *,
        reduces: bool,
        after_reduction: bool,
        affine: bool,
    ) -> None:
        super().__init__()
        self.links, self.reduces = links, reduces
        self.nodes = range(INPUTS, 1 + max(link.target for link in links))
        self.width = channels * len(self.nodes)
        older = FactorisedReduction if after_reduction else Projection
        self.older = older(inputs[0], channels, affine)
        self.newer = Projection(inputs[1], channels, affine)
        self.operations = nn.ModuleDict()
        for index, link in enumerate(links):
            build = OPERATIONS[link.operation]
            self.operations[str(index)] = build(channels, self.stride(link), affine)

    def stride(self, link: Link) -> int:
        return 2 if self.reduces and link.source < INPUTS else 1

    def forward(self, older: Tensor, newer: Tensor, gates: Tensor | None) -> Tensor:
        """`gates` is `[1 or batch, link]`."""
        states = [State(apply(self.older, older)), State(apply(self.newer, newer))]
        operations = {int(key): operation for key, operation in self.operations.items()}
        start = 0
        for node in self.nodes:
            entering = [i for i in operations if self.links[i].target == node]
            branches = [operations[i](states[self.links[i].source]) for i in entering]
            stop = start + len(entering)
            states.append(
                State(gated_sum(branches, None if gates is None else gates[:, start:stop]))
            )
            start = stop
        return torch.cat([state.value for state in states[INPUTS:]], dim=1)


class CellNetwork(nn.Module):
    """A stem, cells with reductions at a third and two thirds of the depth, and a classifier."""

    def __init__(self, architecture: Architecture, *, affine: bool) -> None:
        super().__init__()
        layout = architecture.network
        channels, large = layout.channels, layout.stem == "imagenet"
        self.stem, self.second_stem = _stems(layout.input_shape[0], channels, large)
        widths = (channels, channels) if large else (3 * channels, 3 * channels)
        self.cells = cast(list[Cell], nn.ModuleList())
        after_reduction = large
        for index in range(layout.cells):
            reduces = index in layout.reductions
            channels *= 2 if reduces else 1
            cell = Cell(
                architecture.reduction if reduces else architecture.normal,
                widths,
                channels,
                reduces=reduces,
                after_reduction=after_reduction,
                affine=affine,
            )
            self.cells.append(cell)
            widths, after_reduction = (widths[1], cell.width), reduces
        self.classifier = nn.Linear(widths[1], layout.classes)

    def run(self, x: Tensor, gates: Sequence[Tensor | None], tap: int) -> tuple[Tensor, Tensor]:
        """Return the logits, and the output of cell `tap`."""
        older = self.stem(x)
        newer = tapped = self.second_stem(older)
        for index, (cell, cell_gates) in enumerate(zip(self.cells, gates, strict=True)):
            older, newer = newer, cell(older, newer, cell_gates)
            tapped = newer if index == tap else tapped
        return self.classifier(newer.mean((2, 3))), tapped


class FoundNetwork(CellNetwork):
    """The network that an architecture describes.

    With an auxiliary head, a training pass on several samples returns that head's logits too.
    """

    def __init__(self, architecture: Architecture, *, auxiliary: bool = False) -> None:
        super().__init__(architecture, affine=True)
        self.drop_path = 0.0
        self.tap = architecture.network.reductions[1]
        width, classes = self.cells[self.tap].width, architecture.network.classes
        self.auxiliary = _auxiliary_head(width, classes) if auxiliary else None

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        logits, tapped = self.run(x, [self._path_gates(cell, x) for cell in self.cells], self.tap)
        # The head's last norm sees one pixel a sample, too few in a batch of one.
        if self.training and self.auxiliary is not None and len(x) > 1:
            return logits, self.auxiliary(tapped)
        return logits

    def _path_gates(self, cell: Cell, x: Tensor) -> Tensor | None:
        """Drop-path is a gate for each sample. It spares identities."""
        if not self.training or not self.drop_path:
            return None
        keep = 1 - self.drop_path
        gates = torch.empty(len(x), len(cell.links), device=x.device).bernoulli_(keep).div_(keep)
        for index, operation in enumerate(cell.operations.values()):
            if isinstance(operation, Identity):
                gates[:, index] = 1
        return gates


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int, padding: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def _stems(inputs: int, channels: int, large: bool) -> tuple[nn.Module, nn.Module]:
    if not large:
        return _conv_norm(inputs, 3 * channels, 3, 1, 1), nn.Identity()
    half = channels // 2
    first = _conv_norm(inputs, half, 3, 2, 1), nn.ReLU(), _conv_norm(half, channels, 3, 2, 1)
    return nn.Sequential(*first), nn.Sequential(nn.ReLU(), _conv_norm(channels, channels, 3, 2, 1))


def _auxiliary_head(inputs: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        _conv_norm(inputs, 128, 1, 1, 0),
        nn.ReLU(),
        _conv_norm(128, 768, 2, 1, 0),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(768, classes),
    )
