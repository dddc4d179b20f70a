"""Three tasks that each need a different operation, searched with default settings.

The network is a 1x1 stem, one `Choice`, and a head that sees each pixel alone. Inputs are noise.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from bayesnas.search import Choice, search

WIDTH, SIDE, SAMPLES = 8, 12, 4096


def far_neighbours(x):
    """Pixels four apart."""
    return x[:, :1].roll(4, 2) - x[:, :1].roll(-4, 3)


def local_maxima(x):
    return functional.max_pool2d(x[:, :1], 3, 1, 1)


def own_channels(x):
    """A function of each pixel's own channels."""
    return (x[:, :1] + x[:, 1:2]).abs() - x[:, 2:].abs()


TASKS = {"dilated": far_neighbours, "max pool": local_maxima, "1x1": own_channels}


def network():
    def spatial(kernel, dilation):
        padding = dilation * (kernel // 2)
        conv = nn.Conv2d(WIDTH, WIDTH, kernel, 1, padding, dilation, WIDTH, padding_mode="circular")
        return nn.Sequential(conv, nn.BatchNorm2d(WIDTH))

    candidates = {
        "1x1": nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), nn.BatchNorm2d(WIDTH), nn.ReLU()),
        "3x3": spatial(3, 1),
        "dilated": spatial(5, 2),
        "max pool": nn.MaxPool2d(3, 1, 1),
        "average pool": nn.AvgPool2d(3, 1, 1),
        "identity": nn.Identity(),
    }
    return nn.Sequential(nn.Conv2d(3, WIDTH, 1), Choice(candidates), nn.Conv2d(WIDTH, 1, 1))


def found(task, seed):
    torch.manual_seed(seed)
    inputs = torch.randn(SAMPLES, 3, SIDE, SIDE)
    targets = TASKS[task](inputs)
    batches = DataLoader(TensorDataset(inputs, targets - targets.mean()), 64, shuffle=True)
    return search(network(), batches, loss="mse", seed=seed).chosen["1"]


def run(device, seeds=range(5)):
    for task in TASKS:
        picks = [name for seed in seeds for name in found(task, seed)]
        right = picks.count(task)
        yield {"needs": task, "found": ", ".join(picks), "ok": right >= 0.8 * len(seeds)}
