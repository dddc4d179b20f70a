"""A user's own models."""

from torch import nn


def network(outputs=10, inputs=64):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 40), nn.ReLU(), nn.Linear(40, outputs))


class Moody(nn.Sequential):
    """Its path depends on its data, so it cannot be exported."""

    def __init__(self):
        super().__init__(*network())

    def forward(self, x):
        return super().forward(x * (2 if x.sum() > 0 else 1))


def regressor(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def segmenter(outputs=3):
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Upsample(scale_factor=2)),
        nn.Conv2d(16, outputs, 1),
    )


def solid():
    return nn.Sequential(nn.Conv2d(1, 10, 8), nn.Flatten())
