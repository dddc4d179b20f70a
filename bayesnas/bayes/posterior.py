"""The Laplace posterior about trained weights, and predictions from its draws.

variance = laplace_variance(weight, curvature, samples)
outputs = torch.stack([network(w) for w in draws(weight, scale * variance, 32, generator)])
mean, model_variance = moments(outputs)
noise = noise_variance(targets - mean, model_variance)  # on held-out data
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bayesnas.bayes import updates

COARSE_SCALES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
REFINEMENTS = 2
NOISE_STEPS = 100
DECADES, BISECTIONS = range(-8, 2), 4  # of the widest scale


def prior_variance(weight: Tensor) -> Tensor:
    """The mean square of the weights that are not pruned."""
    return weight.square().sum() / weight.count_nonzero().clamp(min=1)


def laplace_variance(weight: Tensor, curvature: Tensor, samples: int) -> Tensor:
    """Each weight's variance, from its mean `curvature` per sample over `samples` samples.

    The tensor is one group, whose prior variance is the mean square of its weights. A weight of
    exactly zero was pruned, and stays zero.
    """
    prior = prior_variance(weight.to(curvature))
    return updates.posterior_variance(prior, samples * curvature) * (weight != 0)


def draws(
    mean: Tensor, variance: Tensor, count: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Gaussian draws in mirrored pairs, whose first-order errors cancel in a mean."""
    deviation = variance.sqrt()
    for index in range(count):
        if index % 2 == 0:
            unit = torch.randn(mean.shape, generator=generator, device=generator.device)
            step = deviation * unit.to(deviation)
        yield (mean - step if index % 2 else mean + step).to(mean.dtype)


def moments(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The predictive mean and the model's variance, from outputs with the draws on axis 0."""
    variance, mean = torch.var_mean(outputs, 0, correction=0)
    return mean, variance


def noise_variance(errors: Tensor, model_variance: Tensor) -> Tensor:
    """For each output, the variance that best explains `errors` beside the model's own.

    Samples are on axis 0. This is expectation maximisation, with the noise as the hidden part.
    """
    squares, tiny = errors.square(), torch.finfo(errors.dtype).tiny ** 0.5
    noise = squares.mean(0).clamp(min=tiny)
    for _ in range(NOISE_STEPS):
        share = noise / (noise + model_variance)
        noise = (share.square() * squares + share * model_variance).mean(0).clamp(min=tiny)
    return noise


def gaussian_log_density(errors: Tensor, variance: Tensor) -> Tensor:
    return -(errors.square() / variance + (2 * math.pi * variance).log()) / 2


def best_scale(merit: Callable[[float], float]) -> float:
    """The factor on the variances with the highest `merit`, such as a held-out log-likelihood.

    A diagonal posterior ignores that weights make up for each other, so 1 is seldom right.
    Zero, the point prediction, is tried too.
    """
    tried: dict[float, float] = {}

    def best_with(*scales: float) -> float:
        for scale in scales:
            value = merit(scale)
            tried[scale] = -math.inf if math.isnan(value) else value
        return max(tried, key=tried.__getitem__)

    best, factor = best_with(0.0, *COARSE_SCALES), COARSE_SCALES[1] / COARSE_SCALES[0]
    for _ in range(REFINEMENTS if best else 0):
        factor **= 0.5
        best = best_with(best / factor, best * factor)
    return best


def widest_scale(merit: Callable[[float], float], tolerance: float) -> float:
    """The largest factor on the variances whose `merit` is within `tolerance` of the highest.

    Held-out data that are like the training data hardly tell small factors apart, so the very
    best one is a matter of chance, and often says that the model is sure everywhere.
    """
    tried = {scale: merit(scale) for scale in (0.0, *(10.0**power for power in DECADES))}

    def widest() -> float:
        known = {scale: value for scale, value in tried.items() if not math.isnan(value)}
        return max((s for s in known if known[s] >= max(known.values()) - tolerance), default=0.0)

    factor = 10.0
    for _ in range(BISECTIONS if widest() else 0):
        factor **= 0.5
        wider = widest() * factor
        tried[wider] = merit(wider)
    return widest()
