"""The baseline: a network of found DARTS cells, with one eager module for each operation."""

import torch
from torch import nn

from tools.benchmarks.plain_supernet import Halve, projection, separable


def operation(name, c, stride):
    if name == "skip_connect":
        return nn.Identity() if stride == 1 else Halve(c, c, affine=True)
    if name == "max_pool_3x3":
        return nn.MaxPool2d(3, stride, 1)
    if name == "avg_pool_3x3":
        return nn.AvgPool2d(3, stride, 1, count_include_pad=False)
    kernel = int(name[-1])
    if name.startswith("dil"):
        return nn.Sequential(*separable(c, kernel, stride, dilation=2, affine=True))
    first, second = (separable(c, kernel, step, affine=True) for step in (stride, 1))
    return nn.Sequential(*first, *second)


class FoundCell(nn.Module):
    def __init__(self, links, widths, channels, reduces, after_reduction):
        super().__init__()
        self.older = (Halve if after_reduction else projection)(widths[0], channels, affine=True)
        self.newer = projection(widths[1], channels, affine=True)
        self.links = links
        self.edges = nn.ModuleList(
            operation(link.operation, channels, 2 if reduces and link.source < 2 else 1)
            for link in links
        )

    def forward(self, older, newer):
        states = {0: self.older(older), 1: self.newer(newer)}
        for link, edge in zip(self.links, self.edges, strict=True):
            term = edge(states[link.source])
            states[link.target] = states[link.target] + term if link.target in states else term
        return torch.cat(list(states.values())[2:], dim=1)


def conv_norm(inputs, outputs, stride):
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class PlainFound(nn.Module):
    def __init__(self, architecture):
        super().__init__()
        layout = architecture.network
        inputs, c, after_reduction = layout.input_shape[0], layout.channels, layout.stem != "small"
        if after_reduction:
            first = *conv_norm(inputs, c // 2, 2), nn.ReLU(), *conv_norm(c // 2, c, 2)
            second, widths = (nn.ReLU(), *conv_norm(c, c, 2)), (c, c)
        else:
            first, second, widths = conv_norm(inputs, 3 * c, 1), (), (3 * c, 3 * c)
        self.stem, self.second_stem = nn.Sequential(*first), nn.Sequential(*second)
        self.cells = nn.ModuleList()
        for index in range(layout.cells):
            reduces = index in (layout.cells // 3, 2 * layout.cells // 3)
            c *= 2 if reduces else 1
            links = architecture.cells["reduction" if reduces else "normal"]
            self.cells.append(FoundCell(links, widths, c, reduces, after_reduction))
            widths, after_reduction = (widths[1], (links[-1].target - 1) * c), reduces
        self.classifier = nn.Linear(widths[1], layout.classes)

    def forward(self, x):
        older = self.stem(x)
        newer = self.second_stem(older)
        for cell in self.cells:
            older, newer = newer, cell(older, newer)
        return self.classifier(newer.mean((2, 3)))


def plain_copy(tuned):
    plain = PlainFound(tuned.architecture)
    with torch.no_grad():
        for mine, theirs in zip(plain.parameters(), tuned.parameters(), strict=True):
            mine.copy_(theirs)
    return plain
