"""How well a constant would do, and whether a model does better, from sums over batches."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

STANDARD_ERRORS = 2.0
LEAST_EXPLAINED = 1e-3  # of the targets' variance


class Chance(NamedTuple):
    """`score` is the best constant's: an accuracy, or minus a loss.

    `beaten` is False only where there are enough samples to show that the model is no better.
    """

    score: float | None
    beaten: bool
    variance: float | None = None  # of targets that are measurements


def tally_classes(guesses: Tensor, labels: Tensor, losses: Tensor, classes: int) -> Tensor:
    """`[3, classes]`: the count, the hits and the loss of each."""
    weights = torch.ones_like(losses), (guesses == labels).to(losses), losses
    return torch.stack([labels.cpu().bincount(w.cpu().double(), classes) for w in weights])


def chance_of_classes(tally: Tensor) -> Chance:
    """A model beats it by its accuracy over classes, or by its loss if one class prevails."""
    counts, hits, losses = tally[:, tally[0] > 0]
    shares, level = counts / counts.sum(), 1 / len(counts)
    needed = level + STANDARD_ERRORS * level * math.sqrt(level * (1 - level) * (1 / counts).sum())
    entropy = float(-(shares * shares.log()).sum())
    beaten = (hits / counts).mean() > needed or losses.sum() / counts.sum() < 0.9 * entropy
    return Chance(float(shares.max()), bool(beaten) or needed >= (1 + level) / 2)


def tally_values(outputs: Tensor, targets: Tensor) -> Tensor:
    """The sums of all products of 1, the output and the target."""
    columns = torch.stack([torch.ones_like(outputs), outputs, targets]).cpu().double()
    return columns @ columns.t()


def covariance_of(tally: Tensor) -> tuple[Tensor, Tensor]:
    """The means of outputs and targets, and their covariance."""
    means = tally[0, 1:] / tally[0, 0]
    return means, tally[1:, 1:] / tally[0, 0] - means[:, None] * means


def chance_of_labels(tally: Tensor) -> Chance:
    (_, share), covariance = covariance_of(tally)
    needed = STANDARD_ERRORS / math.sqrt(tally[0, 0])
    follows = covariance[0, 1] > needed * covariance.diagonal().prod().sqrt()
    return Chance(
        float(max(share, 1 - share)), bool(follows or needed > 0.5 or not covariance[1, 1])
    )


def chance_of_values(tally: Tensor, sigma: float) -> Chance:
    variance = float(covariance_of(tally)[1][1, 1].clamp(min=0))
    error = float(tally[1, 1] - 2 * tally[1, 2] + tally[2, 2]) / float(tally[0, 0])
    luck = max(STANDARD_ERRORS**2 / float(tally[0, 0]), LEAST_EXPLAINED)
    beaten = error < (1 - luck) * variance or not variance or bool(tally[0, 0] < 16)
    return Chance(-variance / (2 * sigma**2), beaten, variance)
