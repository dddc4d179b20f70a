"""The network that a chain of blocks describes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bayesnas.kernels.branch import Branch, Step
from bayesnas.kernels.dispatch import uses_numba
from bayesnas.models.blocks.design import (
    BlockArchitecture,
    BlockDesign,
    BranchDesign,
    LayerDesign,
)


class BlockBranch(nn.Module):
    """On a CPU it trains through the kernels that fuse norms, ReLUs and convolutions."""

    def __init__(self, design: BranchDesign, inputs: int, block: BlockDesign, axes: int) -> None:
        super().__init__()
        self.kind, self.axes, self.stride = design.kind, axes, block.stride
        layers = design.layers(inputs, block.width, block.stride)
        norm = nn.BatchNorm2d if axes == 2 else nn.BatchNorm1d
        self.layers: Any = nn.ModuleList(_layer(layer, axes) for layer in layers)
        self.norms: Any = nn.ModuleList(norm(layer.outputs) for layer in layers)
        self._roles = ["depthwise" if layer.depthwise else "pointwise" for layer in layers]

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "pool" and self.stride > 1:
            pool = functional.avg_pool2d if self.axes == 2 else functional.avg_pool1d
            x = pool(x, self.stride, ceil_mode=True)
        fuses = self.training and self.axes and uses_numba(x) and len(x) > 1
        x = self._fused(x) if fuses else self._plain(x)
        return x.relu() if self.kind == "plain" else x

    def _plain(self, x: Tensor) -> Tensor:
        for index, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            x = norm(layer(x.relu() if index else x))
        return x

    def _fused(self, x: Tensor) -> Tensor:
        from bayesnas.kernels.cpu.fused_sum import fused_sum

        steps = tuple(
            Step(norm, **{role: layer}, relu=index > 0)
            for index, (role, layer, norm) in enumerate(
                zip(self._roles, self.layers, self.norms, strict=True)
            )
        )
        x = fused_sum([Branch(x.unsqueeze(2) if self.axes == 1 else x, steps)], None)
        return x.squeeze(2) if self.axes == 1 else x


class ChainBlock(nn.ModuleList):
    """A search may remove any branch but the one that a block without `skip` begins with."""

    def __init__(self, design: BlockDesign, inputs: int, axes: int) -> None:
        super().__init__(BlockBranch(branch, inputs, design, axes) for branch in design.branches)
        self.skip = design.skip
        for branch in list(self)[not design.skip :]:
            vars(branch)["bayesnas_removable"] = True

    def forward(self, x: Tensor) -> Tensor:
        first, *others = [x] * self.skip + [branch(x) for branch in self]
        return sum(others, first)


class BlockNetwork(nn.Module):
    """While it trains on values, `unit` has their mean and deviation, which it need not learn."""

    unit: Tensor | None
    columns: Tensor | None

    def __init__(self, architecture: BlockArchitecture) -> None:
        super().__init__()
        self.architecture, columns, axes = architecture, architecture.columns, architecture.axes
        self.blocks = nn.Sequential(
            *(ChainBlock(block, inputs, axes) for block, inputs, _ in architecture.placed())
        )
        width, hidden = architecture.blocks[-1].width, architecture.hidden
        self.hidden = nn.Linear(width, hidden) if hidden else None
        self.classifier = nn.Linear(hidden or width, architecture.outputs)
        self.register_buffer("columns", None if columns is None else torch.tensor(columns))
        self.register_buffer("unit", None)

    def forward(self, x: Tensor) -> Tensor:
        if self.architecture.table:
            x = x.flatten(1)
            x = self.blocks(x if self.columns is None else x.index_select(1, self.columns))
        else:
            x = _mean_of_positions(self.blocks(x))
        x = self.classifier(x if self.hidden is None else self.hidden(x).relu())
        return x if self.unit is None else x * self.unit[1] + self.unit[0]

    @torch.no_grad()
    def fold_unit(self) -> None:
        """Move it into the last layer."""
        if self.unit is not None:
            (mean, deviation), self.unit = self.unit, None
            self.classifier.weight.mul_(deviation[:, None])
            self.classifier.bias.mul_(deviation).add_(mean)


def _layer(design: LayerDesign, axes: int) -> nn.Module:
    inputs, outputs, kernel, stride, depthwise = design
    if not axes:
        return nn.Linear(inputs, outputs, bias=False)
    conv = nn.Conv2d if axes == 2 else nn.Conv1d
    return conv(inputs, outputs, kernel, stride, kernel // 2, 1, inputs**depthwise, bias=False)


def _mean_of_positions(x: Tensor) -> Tensor:
    if uses_numba(x):  # whose kernels would have to transpose the other form's gradient
        return x.movedim(1, -1).flatten(1, -2).mean(1)
    return x.mean(tuple(range(2, x.dim())))
