"""The Hessian of a loss with respect to the network's outputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bayesnas.errors import UserError

LOSSES = ("cross_entropy", "mse", "bce")


@dataclass(frozen=True)
class OutputHessian:
    """`diag(p) - p p^T` for `cross_entropy`, `diag(p (1 - p))` for `bce`, `I / sigma^2` for `mse`.

    Outputs are logits with classes on axis 1. A sample's loss is the sum over its outputs.
    """

    loss: str
    sigma: float = 1.0

    def __post_init__(self) -> None:
        if self.loss not in LOSSES:
            raise UserError(f"Unknown loss {self.loss!r}: choose one of {', '.join(LOSSES)}.")
        if not 0 < self.sigma < math.inf:
            raise UserError(f"sigma must be positive and finite, not {self.sigma}.")

    def diagonal(self, outputs: Tensor) -> Tensor:
        scale = self._root(outputs).square()
        return scale * (1 - scale) if self.loss == "cross_entropy" else scale

    def random_factor(self, outputs: Tensor, generator: torch.Generator | None) -> Tensor:
        """A vector `v` per sample for which the mean of `v v^T` is the Hessian."""
        root = self._root(outputs)
        device = outputs.device if generator is None else generator.device
        bits = torch.randint(2, outputs.shape, generator=generator, device=device)
        factor = root * (2 * bits.to(root) - 1)
        if self.loss == "cross_entropy":
            factor -= root.square() * factor.sum(1, keepdim=True)
        return factor

    def factors(self, outputs: Tensor) -> Iterator[Tensor]:
        """Vectors `v` per sample, one at a time, for which the sum of `v v^T` is the Hessian."""
        root = self._root(outputs)
        if self.loss == "cross_entropy":
            yield from _softmax_factors(root)
            return
        rows = root.reshape(len(root), -1)
        for index in range(rows.shape[1]):
            factor = torch.zeros_like(rows)
            factor[:, index] = rows[:, index]
            yield factor.reshape(root.shape)

    def _root(self, outputs: Tensor) -> Tensor:
        """The square root of the Hessian's diagonal part."""
        logits = outputs.detach().to(torch.promote_types(outputs.dtype, torch.float32))
        if self.loss == "mse":
            return torch.full_like(logits, 1 / self.sigma)
        if self.loss == "bce":
            return (logits.sigmoid() * (-logits).sigmoid()).sqrt()
        if logits.ndim < 2 or logits.shape[1] < 2:
            raise UserError(
                f"cross_entropy needs two or more classes on axis 1, but the outputs have shape "
                f"{tuple(logits.shape)}: use loss='bce' or loss='mse'."
            )
        return logits.softmax(1).sqrt()


def _softmax_factors(root: Tensor) -> Iterator[Tensor]:
    """The Hessian is `diag(q) (I - q q^T) diag(q)` with `q = sqrt(p)`, of rank `classes - 1`.

    The Householder reflection that sends `q` to the last axis gives a basis of the rest.
    """
    q = root.reshape(*root.shape[:2], -1)
    normal = q.clone()
    normal[:, -1] += 1
    normal /= normal[:, -1:].clone()
    for position in range(q.shape[2]):
        for label in range(q.shape[1] - 1):
            column = torch.zeros_like(q)
            column[:, :, position] = -normal[:, :, position] * q[:, label, position, None]
            column[:, label, position] += 1
            yield (column * q).reshape(root.shape)
