"""The baseline: the unpruned tree-cell PyramidNet in stock modules, sharing no code with ours."""

import torch
from torch import nn
from torch.nn import functional


def edge(channels, *convs):
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), *convs)


def pointwise(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 1, bias=False)


def separable(c, kernel):
    return edge(c, nn.Conv2d(c, c, kernel, 1, kernel // 2, groups=c, bias=False), pointwise(c, c))


def average():
    return nn.AvgPool2d(3, 1, 1, count_include_pad=False)


class Fork(nn.Module):
    """An edge, then its children: on copies and averaged, or on halves and joined."""

    def __init__(self, first, *children, split=False):
        super().__init__()
        self.first, self.branches, self.split = first, nn.ModuleList(children), split

    def forward(self, x):
        x = self.first(x)
        if self.split:
            return torch.cat(
                [f(half) for f, half in zip(self.branches, x.chunk(2, 1), strict=True)], 1
            )
        return sum(branch(x) for branch in self.branches) / len(self.branches)


class Block(nn.Module):
    def __init__(self, inputs, c, stride):
        super().__init__()
        self.stride, self.gained = stride, 4 * c - inputs
        one, other = (edge(c, nn.Conv2d(c, c, 3, stride, 1, groups=2, bias=False)) for _ in "12")
        self.tree = Fork(
            nn.Sequential(nn.BatchNorm2d(inputs), pointwise(inputs, c)),
            Fork(
                one,
                Fork(edge(c, pointwise(c, c)), average(), separable(c // 2, 7), split=True),
                Fork(nn.MaxPool2d(3, 1, 1), separable(c, 3), separable(c, 5)),
            ),
            Fork(
                other,
                Fork(separable(c, 5), separable(c, 5), average(), average()),
                Fork(separable(c, 3), average(), separable(c, 3)),
            ),
        )
        self.out = edge(c, pointwise(c, 4 * c), nn.BatchNorm2d(4 * c))

    def forward(self, x):
        shortcut = functional.avg_pool2d(x, 2, ceil_mode=True) if self.stride == 2 else x
        return self.out(self.tree(x)) + functional.pad(shortcut, (0, 0, 0, 0, 0, self.gained))


def plain_copy(tuned):
    layout = tuned.architecture.network
    width, blocks = layout.channels, layout.cells
    layers = [nn.Conv2d(layout.input_shape[0], width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)]
    for i in range(1, blocks + 1):
        c = round(layout.channels * (1 + 84 / 16 * i / blocks)) // 2 * 2
        layers.append(Block(width, c, 2 if i - 1 in (blocks // 3, 2 * blocks // 3) else 1))
        width = 4 * c
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, layout.classes)
    plain = nn.Sequential(*layers, edge(width, *head))
    with torch.no_grad():
        for mine, theirs in zip(plain.parameters(), tuned.parameters(), strict=True):
            mine.copy_(theirs)
    return plain
