"""What the draws of a posterior predict together, and how well that fits the targets."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.bayes.posterior import gaussian_log_density, moments
from bayesnas.errors import UserError
from bayesnas.task.likelihoods import Categorical, Gaussian, Likelihood

BINS = 15


@dataclass(frozen=True)
class Classes:
    """`logits` are those of the mean probabilities. With `binary`, each is a label of its own."""

    logits: Tensor
    binary: bool = False
    axis: int = 1  # of the classes; `scores` and `reliability` need it to be 1

    @property
    def probabilities(self) -> Tensor:
        return self.logits.sigmoid() if self.binary else self.logits.softmax(self.axis)

    def scores(self, targets: Tensor) -> dict[str, float]:
        """The mean `log_likelihood`, the `accuracy`, and `ece`, the expected calibration error."""
        if self.binary:
            losses = functional.binary_cross_entropy_with_logits(
                self.logits, targets.to(self.logits), reduction="none"
            )
        else:
            losses = functional.cross_entropy(self.logits, targets, reduction="none")
        counts, confidence, accuracy = self.reliability(targets)
        shares = counts / counts.sum()
        return {
            "log_likelihood": -float(losses.cpu().double().sum()) / len(targets),
            "accuracy": float(shares @ accuracy),
            "ece": float(shares @ (confidence - accuracy).abs()),
        }

    def reliability(self, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The count, mean confidence and accuracy in each bin of confidence that is not empty."""
        if self.binary:
            confidence, right = self.logits.abs().sigmoid(), (self.logits > 0) == (targets > 0.5)
        else:
            confidence, guesses = self.probabilities.max(1)
            right = guesses == (targets.argmax(1) if targets.is_floating_point() else targets)
        confidence, right = (x.flatten().cpu().double() for x in (confidence, right))
        bins = (confidence.nan_to_num() * BINS).long().clamp(max=BINS - 1)
        counts = bins.bincount().double()
        used = counts > 0
        confidence, accuracy = (bins.bincount(x)[used] / counts[used] for x in (confidence, right))
        return counts[used], confidence, accuracy


@dataclass(frozen=True)
class Values:
    """A Gaussian for each output. More data would shrink `model_variance`, but not the noise."""

    mean: Tensor
    model_variance: Tensor
    noise_variance: Tensor

    @property
    def variance(self) -> Tensor:
        return self.model_variance + self.noise_variance

    def interval(self, probability: float = 0.95) -> tuple[Tensor, Tensor]:
        """The bounds that a new target lies between with this probability."""
        if not 0 < probability < 1:
            raise UserError(f"probability={probability} is out of range: give one between 0 and 1.")
        reach = NormalDist().inv_cdf((1 + probability) / 2) * self.variance.sqrt()
        return self.mean - reach, self.mean + reach

    def scores(self, targets: Tensor) -> dict[str, float]:
        """The mean `log_likelihood`, the `rmse`, and the `coverage` of the 95% intervals."""
        errors, (low, high) = (targets - self.mean).cpu().double(), self.interval()
        densities = gaussian_log_density(errors, self.variance.cpu().double())
        return {
            "log_likelihood": float(densities.sum()) / len(targets),
            "rmse": float(errors.square().mean().sqrt()),
            "coverage": float(((low <= targets) & (targets <= high)).cpu().double().mean()),
        }


Prediction = Classes | Values


def combine(
    outputs: Tensor, likelihood: Likelihood | None, noise: Tensor | float = 0.0
) -> Prediction:
    """`outputs` has the draws on axis 0. Probabilities are averaged as logarithms, so that a
    confident mistake keeps a finite likelihood."""
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    if isinstance(likelihood, Gaussian):
        mean, variance = moments(outputs)
        return Values(mean, variance, torch.as_tensor(noise).to(mean).expand_as(mean))
    if not isinstance(likelihood, Categorical):
        yes, no = (functional.logsigmoid(x).logsumexp(0) for x in (outputs, -outputs))
        return Classes(yes - no, binary=True)
    axis = likelihood.axis % (outputs.dim() - 1)
    return Classes(outputs.log_softmax(axis + 1).logsumexp(0) - math.log(len(outputs)), axis=axis)
