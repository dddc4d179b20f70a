"""Hand-designed and random networks for CIFAR-10, each as wide as a budget of MACs allows."""

import random
from bisect import bisect_right
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from bayesnas.graph.cost import count_macs
from bayesnas.models.blocks.design import BlockArchitecture, BlockDesign, BranchDesign
from bayesnas.models.blocks.network import BlockNetwork
from bayesnas.models.blocks.space import WIDTHS, BlockSpace, widest

SPACE = BlockSpace((3, 32, 32), 10)


def conv_norm(inputs, outputs, kernel, stride):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Basic(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first, self.second = (
            conv_norm(inputs, outputs, 3, stride),
            conv_norm(outputs, outputs, 3, 1),
        )
        self.stride = stride
        self.shortcut = nn.Identity() if stride == 1 else conv_norm(inputs, outputs, 1, 1)

    def forward(self, x):
        shortcut = self.shortcut(x[..., :: self.stride, :: self.stride])
        return (self.second(self.first(x).relu()) + shortcut).relu()


def resnet(width, stem_stride, depths):
    """MLPerf Tiny's ResNet-8 has a width of 16, a stem of stride 1, and a block in each stage."""
    layers = [conv_norm(3, before := round(width), 3, stem_stride), nn.ReLU()]
    for stage, depth in enumerate(depths):
        for index in range(depth):
            now = round(width * 2**stage)
            layers.append(Basic(before, before := now, 2 if stage and not index else 1))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 10))


def mobile(width, stem_stride, depths, expansion, kernel):
    """As MobileNetV2: a block that strides has no shortcut."""
    blocks = [BlockDesign((BranchDesign("plain", 3),), before := round(width), stem_stride)]
    for stage, depth in enumerate(depths):
        for index in range(depth):
            branch, strides = (
                BranchDesign("inverted", kernel, expansion * before),
                stage and not index,
            )
            before = round(width * 1.75**stage)
            blocks.append(BlockDesign((branch,), before, 2 if strides else 1, not strides))
    last = BlockDesign((BranchDesign("plain"),), 4 * before)
    return BlockNetwork(BlockArchitecture(SPACE.input_shape, 10, (*blocks, last)))


HAND_DESIGNED = {
    "ResNet-8": partial(resnet, stem_stride=1, depths=(1, 1, 1)),
    "ResNet-8, stem of stride 2": partial(resnet, stem_stride=2, depths=(1, 1, 1)),
    "ResNet-6, stem of stride 2": partial(resnet, stem_stride=2, depths=(0, 1, 1)),
    "ResNet-10, four stages": partial(resnet, stem_stride=1, depths=(0, 1, 1, 2)),
    "7 inverted": partial(mobile, stem_stride=2, depths=(2, 3, 2), expansion=3, kernel=3),
    "4 inverted, 5x5": partial(mobile, stem_stride=2, depths=(0, 2, 2), expansion=4, kernel=5),
    "5 inverted, stem of stride 1": partial(
        mobile, stem_stride=1, depths=(0, 1, 2, 2), expansion=3, kernel=3
    ),
    "the search's own baseline": lambda width: BlockNetwork(SPACE.plain(width)),
}


def hand_designed(name, macs):
    make, example = HAND_DESIGNED[name], torch.zeros(1, *SPACE.input_shape)
    widths = [width for width in WIDTHS if width < 100]
    return make(widths[bisect_right(widths, macs, key=lambda w: count_macs(make(w), example)) - 1])


def random_design(seed, macs):
    """Half of the supernet's branches stay, by chance, and each layer gets a random share."""

    def scaled(scale):
        chance, blocks = random.Random(seed), []

        def share(width):
            return max(1, round(width * chance.uniform(0.25, 1) * scale / 32))

        for block in supernet.blocks:
            width = blocks[-1].width if block.skip else share(block.width)
            branches = tuple(
                replace(branch, hidden=branch.hidden and share(branch.hidden))
                for index, branch in enumerate(block.branches)
                if not (index or block.skip) or chance.random() < 0.5
            )
            blocks += [replace(block, branches=branches, width=width)] * bool(branches)
        return replace(supernet, blocks=tuple(blocks), hidden=share(supernet.hidden))

    supernet = SPACE.supernet_for({"macs": macs})
    return scaled(widest(scaled, {"macs": macs}))
