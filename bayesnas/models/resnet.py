"""Residual networks for small images and for one-dimensional signals."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F


def resnet18(channels: int = 3, classes: int = 10) -> nn.Module:
    """ResNet-18 with a 3x3 stem and no pooling after it, for 32 px images."""
    return _image_resnet(channels, classes, (64, 128, 256, 512), blocks=2, project=True)


def resnet20(channels: int = 3, classes: int = 10) -> nn.Module:
    """He et al.'s CIFAR-10 network, whose shortcuts are padded with zeros."""
    return _image_resnet(channels, classes, (16, 32, 64), blocks=3, project=False)


def resnet56(channels: int = 3, classes: int = 10) -> nn.Module:
    """`resnet20` with nine blocks in each stage."""
    return _image_resnet(channels, classes, (16, 32, 64), blocks=9, project=False)


def resnet33(channels: int = 1, classes: int = 4, dropout: float = 0.5) -> nn.Module:
    """The 33 convolutions for ECG records, `[batch, channels, time]`, of any length."""
    widths = [64] + [64 << (index // 4) for index in range(16)]
    blocks = [
        SignalBlock(widths[index], widths[index + 1], 1 + index % 2, dropout, first=index == 0)
        for index in range(16)
    ]
    return nn.Sequential(
        OrderedDict(
            stem=nn.Sequential(*_signal_conv(channels, 64, 1), nn.BatchNorm1d(64), nn.ReLU()),
            blocks=nn.Sequential(*blocks),
            norm=nn.BatchNorm1d(widths[-1]),
            relu=nn.ReLU(),
            pool=nn.AdaptiveAvgPool1d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(widths[-1], classes),
        )
    )


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, project: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv_and_norm(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = _conv_and_norm(outputs, outputs, 3, 1)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1 and project:
            self.shortcut = nn.Sequential(*_conv_and_norm(inputs, outputs, 1, stride))
        elif stride > 1:
            self.shortcut = PaddedShortcut(outputs - inputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return (branch + self.shortcut(x)).relu_()


class PaddedShortcut(nn.Module):
    def __init__(self, added: int, stride: int) -> None:
        super().__init__()
        self.stride, self.padding = stride, (0, 0, 0, 0, added // 2, added - added // 2)

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, :: self.stride, :: self.stride], self.padding)


class SignalBlock(nn.Module):
    """Twice norm, ReLU, dropout and convolution. The `first` block opens with its convolution."""

    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float, first: bool) -> None:
        super().__init__()

        def activation(width: int) -> list[nn.Module]:
            return [nn.BatchNorm1d(width), nn.ReLU(inplace=True), nn.Dropout(dropout)]

        self.stride, self.added = stride, outputs - inputs
        self.branch = nn.Sequential(
            *([] if first else activation(inputs)),
            *_signal_conv(inputs, outputs, stride),
            *activation(outputs),
            *_signal_conv(outputs, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut = F.max_pool1d(x, self.stride, ceil_mode=True) if self.stride > 1 else x
        return self.branch(x) + (F.pad(shortcut, (0, 0, 0, self.added)) if self.added else shortcut)


def _signal_conv(inputs: int, outputs: int, stride: int) -> tuple[nn.Module, nn.Module]:
    # An even kernel needs uneven padding to keep the length.
    return nn.ConstantPad1d((7, 8), 0), nn.Conv1d(inputs, outputs, 16, stride, bias=False)


def _conv_and_norm(
    inputs: int, outputs: int, kernel: int, stride: int
) -> tuple[nn.Module, nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv, nn.BatchNorm2d(outputs)


def _image_resnet(
    channels: int, classes: int, widths: Sequence[int], blocks: int, project: bool
) -> nn.Module:
    stem = nn.Sequential(*_conv_and_norm(channels, widths[0], 3, 1), nn.ReLU(inplace=True))
    layers: OrderedDict[str, nn.Module] = OrderedDict(stem=stem)
    for stage, (inputs, width) in enumerate(zip([widths[0], *widths], widths, strict=False), 1):
        layers[f"layer{stage}"] = nn.Sequential(
            BasicBlock(inputs, width, 1 if stage == 1 else 2, project),
            *(BasicBlock(width, width, 1, project) for _ in range(blocks - 1)),
        )
    layers.update(
        pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(widths[-1], classes)
    )
    return nn.Sequential(layers)
