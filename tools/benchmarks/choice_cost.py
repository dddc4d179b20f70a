"""The time of a search through `Choice`, over that of training all its candidates for as long."""

import copy
from functools import partial

import torch
from torch import nn

from bayesnas.runs.memory import reusing_memory
from bayesnas.search import Budget, Choice, search
from tools.benchmarks.compress_cost import CASES, plain_epoch, timed, warm_up

MOST_TIME = 0.6


def normed(*layers):
    return nn.Sequential(*layers, nn.BatchNorm2d(layers[-1].out_channels), nn.ReLU())


def convolutions():
    def choice(inputs, outputs, stride):
        candidates = {}
        for k in 3, 5:
            depthwise = nn.Conv2d(inputs, inputs, k, stride, k // 2, groups=inputs)
            candidates[f"full {k}"] = normed(nn.Conv2d(inputs, outputs, k, stride, k // 2))
            candidates[f"separable {k}"] = normed(depthwise, nn.Conv2d(inputs, outputs, 1))
        return Choice(candidates)

    layers = (choice(*shape) for shape in ((16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(normed(nn.Conv2d(3, 16, 3, padding=1)), *layers, *head)


def perceptrons():
    def choice():
        widths = 64, 256, 512
        return Choice(
            {str(n): nn.Sequential(nn.Linear(256, n), nn.ReLU(), nn.Linear(n, 256)) for n in widths}
        )

    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), choice(), choice(), nn.Linear(256, 10))


def run(device):
    warm_up(device)
    for build, data in (convolutions, "CNN"), (perceptrons, "MLP"):
        batches, held_out = CASES[data].loaders()
        for epochs in 2, 10:
            torch.manual_seed(0)
            epoch = partial(plain_epoch, copy.deepcopy(model := build()), batches, device)
            options = {"budget": Budget(macs=0.4), "validation": held_out, "device": device}
            searching = partial(search, model, batches, epochs=epochs, progress=False, **options)
            with reusing_memory():
                before, ours, after = (timed(x, device)[1] for x in (epoch, searching, epoch))
            ratio = ours / (epochs * (before + after) / 2)
            row = {"model": build.__name__, "epochs": epochs, "seconds": ours}
            yield row | {"over all candidates": ratio, "ok": ratio <= MOST_TIME}
