"""The likelihoods of a model's outputs. Each gives a loss, a loss for imitating a teacher, and
the Hessian of a sample's loss in its outputs.

Losses come for each position, so that the task can leave out those that do not count.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.errors import UserError
from bayesnas.task.chance import (
    Chance,
    chance_of_classes,
    chance_of_labels,
    chance_of_values,
    tally_classes,
    tally_values,
)

IGNORED = -100
VOID = 255  # what segmentation masks have at unlabelled pixels


class Likelihood(Protocol):
    def aligned(self, targets: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The targets as `losses` takes them, and the positions that they label if not all."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """They broadcast against `outputs`, as the positions of `aligned` do."""

    def right(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        """Where the likeliest label is the true one; None if there are no labels."""

    def imitation(self, outputs: Tensor, taught: Tensor) -> Tensor: ...

    def tally(self, outputs: Tensor, targets: Tensor, counted: Tensor | None) -> Tensor:
        """Sums that can be added up over batches, for `chance`."""

    def chance(self, tally: Tensor) -> Chance: ...

    def softened(self, softening: float) -> "Likelihood":
        """For `imitation` and the Hessian, in which a confident model would show too little."""

    def diagonal(self, outputs: Tensor) -> Tensor: ...

    def random_factor(self, outputs: Tensor, generator: torch.Generator | None) -> Tensor:
        """A vector `v` per sample for which the mean of `v v^T` is the Hessian."""

    def factors(self, outputs: Tensor) -> Iterator[Tensor]:
        """Vectors `v` per sample, one at a time, for which the sum of `v v^T` is the Hessian."""


@dataclass(frozen=True)
class Categorical:
    """Logits along `axis`, with the Hessian `diag(p) - p p^T`.

    With `shifted`, each position predicts the next one's label, as in a language model.
    """

    axis: int = 1
    shifted: bool = False
    smoothing: float = 0.0
    softening: float = 1.0

    def aligned(self, targets: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        if targets.is_floating_point():
            return targets, None
        if self.shifted:
            targets = functional.pad(targets[:, 1:].long(), (0, 1), value=IGNORED)
        labels = targets.long().unsqueeze(self.axis)
        labelled = (labels >= 0) & (labels < outputs.shape[self.axis])
        return labels * labelled, labelled

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        surprise = outputs.log_softmax(self.axis)
        if targets.is_floating_point():
            fit = (surprise * targets).sum(self.axis, keepdim=True)
        else:
            fit = surprise.gather(self.axis, targets)
        if self.smoothing:
            fit = fit.lerp(surprise.mean(self.axis, keepdim=True), self.smoothing)
        return -fit

    def right(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        if self.shifted:
            return None
        labels = targets.argmax(self.axis, True) if targets.is_floating_point() else targets
        return outputs.max(self.axis, keepdim=True).indices == labels

    def imitation(self, outputs: Tensor, taught: Tensor) -> Tensor:
        ours, theirs = ((x / self.softening).log_softmax(self.axis) for x in (outputs, taught))
        divergence = functional.kl_div(ours, theirs, reduction="none", log_target=True)
        return self.softening**2 * divergence.sum(self.axis, keepdim=True)

    def tally(self, outputs: Tensor, targets: Tensor, counted: Tensor | None) -> Tensor:
        guesses = outputs.max(self.axis, keepdim=True).indices
        labels = targets.argmax(self.axis, True) if targets.is_floating_point() else targets
        parts = _counted(counted, guesses, labels, self.losses(outputs, labels))
        return tally_classes(parts[0], parts[1], parts[2], outputs.shape[self.axis])

    def chance(self, tally: Tensor) -> Chance:
        found = chance_of_classes(tally)
        return found._replace(score=None) if self.shifted else found

    def softened(self, softening: float) -> "Categorical":
        return replace(self, softening=softening)

    def diagonal(self, outputs: Tensor) -> Tensor:
        chances = self._root(outputs).square()
        return chances * (1 - chances) / self.softening**2

    def random_factor(self, outputs: Tensor, generator: torch.Generator | None) -> Tensor:
        root = self._root(outputs)
        factor = root * _signs(root, generator)
        factor -= root.square() * factor.sum(self.axis, keepdim=True)
        return factor / self.softening

    def factors(self, outputs: Tensor) -> Iterator[Tensor]:
        """The Hessian is `diag(q) (I - q q^T) diag(q)` with `q = sqrt(p)`, of rank `classes - 1`.

        The Householder reflection that sends `q` to the last axis gives a basis of the rest.
        """
        root = self._root(outputs).movedim(self.axis, 1)
        q = root.reshape(*root.shape[:2], -1)
        normal = q.clone()
        normal[:, -1] += 1
        normal /= normal[:, -1:].clone()
        for position in range(q.shape[2]):
            for label in range(q.shape[1] - 1):
                column = torch.zeros_like(q)
                column[:, :, position] = -normal[:, :, position] * q[:, label, position, None]
                column[:, label, position] += 1
                yield (column * q / self.softening).reshape(root.shape).movedim(1, self.axis)

    def _root(self, outputs: Tensor) -> Tensor:
        return (outputs / self.softening).softmax(self.axis).sqrt()


class _Independent:
    """Each output has a target of its own, so the Hessian is its `diagonal`."""

    diagonal: Callable[[Tensor], Tensor]

    def aligned(self, targets: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        return targets.to(outputs.dtype).reshape(outputs.shape), None

    def tally(self, outputs: Tensor, targets: Tensor, counted: Tensor | None) -> Tensor:
        return tally_values(*_counted(counted, outputs, targets))

    def softened(self, softening: float) -> "Likelihood":
        return self  # type: ignore[return-value]

    def random_factor(self, outputs: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.diagonal(outputs).sqrt() * _signs(outputs, generator)

    def factors(self, outputs: Tensor) -> Iterator[Tensor]:
        rows = self.diagonal(outputs).sqrt().reshape(len(outputs), -1)
        for index in range(rows.shape[1]):
            factor = torch.zeros_like(rows)
            factor[:, index] = rows[:, index]
            yield factor.reshape(outputs.shape)


@dataclass(frozen=True)
class Bernoulli(_Independent):
    """A logit for each label, with the Hessian `diag(p (1 - p))`."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, targets, reduction="none")

    def right(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        return (outputs > 0) == (targets > 0.5)

    def imitation(self, outputs: Tensor, taught: Tensor) -> Tensor:
        chances = taught.sigmoid()
        return self.losses(outputs, chances) - self.losses(taught, chances)

    def chance(self, tally: Tensor) -> Chance:
        return chance_of_labels(tally)

    def diagonal(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() * (-outputs).sigmoid()


@dataclass(frozen=True)
class Gaussian(_Independent):
    """The loss `(y - f)^2 / (2 sigma^2)`, with the Hessian `I / sigma^2`."""

    sigma: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.sigma < math.inf:
            raise UserError(f"sigma must be positive and finite, not {self.sigma}.")

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square() / (2 * self.sigma**2)

    def right(self, outputs: Tensor, targets: Tensor) -> Tensor | None:
        return None

    def imitation(self, outputs: Tensor, taught: Tensor) -> Tensor:
        return self.losses(outputs, taught)

    def chance(self, tally: Tensor) -> Chance:
        return chance_of_values(tally, self.sigma)

    def diagonal(self, outputs: Tensor) -> Tensor:
        return torch.full_like(outputs, self.sigma**-2)


def _counted(counted: Tensor | None, *tensors: Tensor) -> list[Tensor]:
    return [x.flatten() if counted is None else x.masked_select(counted) for x in tensors]


def _signs(like: Tensor, generator: torch.Generator | None) -> Tensor:
    device = like.device if generator is None else generator.device
    return 2 * torch.randint(2, like.shape, generator=generator, device=device).to(like) - 1


def _categorical(outputs: Tensor, targets: Tensor | None, tokens: bool) -> list[Likelihood]:
    if outputs.dim() < 2 or max(outputs.shape[1], outputs.shape[-1]) < 2:
        raise UserError(
            f"cross_entropy needs two or more classes, but the outputs have shape "
            f"{list(outputs.shape)}: use loss='bce' or loss='mse'."
        )
    axes = [-1, 1] if tokens and outputs.dim() == 3 else [1, -1]
    if targets is not None:
        axes = [axis for axis in axes if _are_labels(targets, outputs.movedim(axis, -1), axis)]
    shifts = [False, True] if tokens and outputs.dim() == 3 else [False]
    return [Categorical(axis, shifted) for axis in axes for shifted in shifts]


def _are_labels(targets: Tensor, logits: Tensor, axis: int) -> bool:
    """`logits` have their classes last."""
    if not targets.is_floating_point():
        return targets.shape == logits.shape[:-1] and logits.shape[-1] > 1
    if targets.dim() != logits.dim() or targets.movedim(axis, -1).shape != logits.shape:
        return False
    return bool(((targets.sum(axis) - 1).abs() < 0.05).any() and (targets >= 0).all())


def _each_output(*found: Likelihood) -> Callable[[Tensor, Tensor | None, bool], list[Likelihood]]:
    return lambda outputs, targets, tokens: (
        list(found) if targets is None or targets.numel() == outputs.numel() else []
    )


LIKELIHOODS = {
    "cross_entropy": _categorical,
    "mse": _each_output(Gaussian(), Gaussian(0.5**0.5)),
    "bce": _each_output(Bernoulli()),
}
"""For each name of a loss: from outputs, targets and whether those are a Hugging Face model's, to
the likelihoods that fit their shapes. The name means the first; any may match a user's own loss.
"""
