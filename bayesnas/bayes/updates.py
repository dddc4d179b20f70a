"""The updates of one parameter with curvature `H >= 0` under a prior of variance `gamma`."""

import math

import torch
from torch import Tensor

# A Gaussian's entropy is zero at this variance, about 0.05855.
ZERO_ENTROPY = 1 / (2 * math.pi * math.e)
# Without a floor a dead unit, whose curvature is zero, gets an infinite variance and never goes.
CURVATURE_FLOOR = 1e-3


def posterior_variance(variance: Tensor, curvature: Tensor) -> Tensor:
    return variance / (1 + variance * curvature)


def slope(variance: Tensor, curvature: Tensor) -> Tensor:
    """`(gamma - C) / gamma^2`, in a form that does not cancel."""
    return curvature / (1 + variance * curvature)


def in_series(*variances: Tensor) -> Tensor:
    """`1 / sum(1 / s)`: off as soon as one of them is."""
    first, *others = (variance.reciprocal() for variance in variances)
    return sum(others, first).reciprocal()


def entropy(variance: Tensor, zero_at: float = ZERO_ENTROPY) -> Tensor:
    """In nats. A variance of zero gives a large negative number, not minus infinity."""
    return (variance / zero_at).clamp(min=torch.finfo(variance.dtype).tiny).log() / 2
