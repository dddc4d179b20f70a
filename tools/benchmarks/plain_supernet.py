"""The baseline: a DARTS supernet as it is usually written, one eager module for each operation.

It shares no code with the package, so it also serves the tests as an oracle.
"""

import torch
from torch import nn
from torch.nn import functional


def norm(channels, affine=False):
    return nn.BatchNorm2d(channels, affine=affine)


def separable(channels, kernel, stride, dilation=1, affine=False):
    padding = dilation * (kernel // 2)
    return [
        nn.ReLU(),
        nn.Conv2d(channels, channels, kernel, stride, padding, dilation, channels, bias=False),
        nn.Conv2d(channels, channels, 1, bias=False),
        norm(channels, affine),
    ]


def projection(inputs, outputs, affine=False):
    conv = nn.Conv2d(inputs, outputs, 1, bias=False)
    return nn.Sequential(nn.ReLU(), conv, norm(outputs, affine))


class Halve(nn.Module):
    def __init__(self, inputs, outputs, affine=False):
        super().__init__()
        self.even = nn.Conv2d(inputs, outputs - outputs // 2, 1, stride=2, bias=False)
        self.odd = nn.Conv2d(inputs, outputs // 2, 1, stride=2, bias=False)
        self.norm = norm(outputs, affine)

    def forward(self, x):
        x = x.relu()
        shifted = x[:, :, 1:, 1:]
        if x.shape[2] % 2 or x.shape[3] % 2:
            shifted = functional.pad(shifted, (0, 1, 0, 1))
        return self.norm(torch.cat([self.even(x), self.odd(shifted)], dim=1))


def candidates(c, stride):
    return [
        nn.Sequential(*separable(c, 3, stride), *separable(c, 3, 1)),
        nn.Sequential(*separable(c, 5, stride), *separable(c, 5, 1)),
        nn.Sequential(*separable(c, 3, stride, dilation=2)),
        nn.Sequential(*separable(c, 5, stride, dilation=2)),
        nn.Sequential(nn.MaxPool2d(3, stride, 1), norm(c)),
        nn.Sequential(nn.AvgPool2d(3, stride, 1, count_include_pad=False), norm(c)),
        nn.Identity() if stride == 1 else Halve(c, c),
    ]


class Mixed(nn.ModuleList):
    def forward(self, x, weights):
        return sum(weight * operation(x) for operation, weight in zip(self, weights, strict=True))


class PlainCell(nn.Module):
    def __init__(self, widths, channels, reduces, after_reduction):
        super().__init__()
        self.older = (Halve if after_reduction else projection)(widths[0], channels)
        self.newer = projection(widths[1], channels)
        self.edges = nn.ModuleList(
            Mixed(candidates(channels, 2 if reduces and source < 2 else 1))
            for node in range(2, 6)
            for source in range(node)
        )

    def forward(self, older, newer, weights):
        states = [self.older(older), self.newer(newer)]
        edges = zip(self.edges, weights, strict=True)
        for _ in range(4):
            entering = zip(states, edges, strict=False)
            states.append(sum(edge(state, gates) for state, (edge, gates) in entering))
        return torch.cat(states[2:], dim=1)


class PlainSupernet(nn.Module):
    def __init__(self, inputs=3, classes=10, cells=8, channels=16):
        super().__init__()
        self.gates = nn.Parameter(torch.ones(cells * 14 * (7 + 1)))
        stem = nn.Conv2d(inputs, 3 * channels, 3, padding=1, bias=False)
        self.stem = nn.Sequential(stem, nn.BatchNorm2d(3 * channels))
        self.cells = nn.ModuleList()
        widths, after_reduction = (3 * channels, 3 * channels), False
        for index in range(cells):
            reduces = index in (cells // 3, 2 * cells // 3)
            channels *= 2 if reduces else 1
            self.cells.append(PlainCell(widths, channels, reduces, after_reduction))
            widths, after_reduction = (widths[1], 4 * channels), reduces
        self.classifier = nn.Linear(widths[1], classes)

    def forward(self, x):
        operations, edges = self.gates.tensor_split([len(self.cells) * 14 * 7])
        weights = operations.view(-1, 14, 7) * edges.view(-1, 14, 1)
        older = newer = self.stem(x)
        for cell, cell_weights in zip(self.cells, weights, strict=True):
            older, newer = newer, cell(older, newer, cell_weights)
        return self.classifier(newer.mean((2, 3)))


def parameter_pairs(plain, tuned):
    """Each parameter of the plain supernet, with its counterpart in the package's."""
    others = [parameter for parameter in tuned.parameters() if parameter is not tuned.gate.weight]
    return list(zip(plain.parameters(), [tuned.gate.weight, *others], strict=True))


def plain_copy(tuned):
    layout = tuned.model.architecture.network
    plain = PlainSupernet(layout.input_shape[0], layout.classes, layout.cells, layout.channels)
    with torch.no_grad():
        for mine, theirs in parameter_pairs(plain, tuned):
            mine.copy_(theirs)
    return plain
