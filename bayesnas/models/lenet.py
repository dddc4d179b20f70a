"""The two LeNets of the compression literature."""

from collections import OrderedDict
from collections.abc import Sequence
from math import prod

from torch import nn

from bayesnas.errors import UserError


def lenet300(input_shape: Sequence[int] = (1, 28, 28), classes: int = 10) -> nn.Module:
    """LeNet-300-100: two hidden layers on the flattened input."""
    return nn.Sequential(
        OrderedDict(
            flatten=nn.Flatten(),
            fc1=nn.Linear(prod(input_shape), 300),
            relu1=nn.ReLU(),
            fc2=nn.Linear(300, 100),
            relu2=nn.ReLU(),
            fc3=nn.Linear(100, classes),
        )
    )


def lenet5(input_shape: Sequence[int] = (1, 28, 28), classes: int = 10) -> nn.Module:
    """Caffe's LeNet-5, 20-50-800-500 on MNIST. Images under 16 px get padded convolutions."""
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        raise UserError(
            f"LeNet-5 needs images [channels, height, width] of at least 4 px, not {input_shape}"
        )
    channels, *extent = input_shape
    padding = 0 if min(extent) >= 16 else 2
    for _ in range(2):
        extent = [(size + 2 * padding - 4) // 2 for size in extent]
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(channels, 20, 5, padding=padding),
            pool1=nn.MaxPool2d(2),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(20, 50, 5, padding=padding),
            pool2=nn.MaxPool2d(2),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            fc1=nn.Linear(50 * prod(extent), 500),
            relu3=nn.ReLU(),
            fc2=nn.Linear(500, classes),
        )
    )
