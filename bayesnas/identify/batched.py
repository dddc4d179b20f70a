"""What the tasks share: the cycle on a batch of small networks, and its linear algebra."""

from typing import cast

import torch
from torch import Tensor

from bayesnas.bayes.priors import Prior
from bayesnas.engine.cycle import Cycle, Prunable
from bayesnas.engine.trainer import Trainer
from bayesnas.settings import Pruning

JITTER = 1e-13  # of a matrix scaled to a unit diagonal


class WeightCycle(Cycle):
    """The prior is on the model's `weight`, and the trainer's steps include the penalty."""

    def __init__(self, trainer: Trainer, prior: Prior, settings: Pruning) -> None:
        super().__init__(trainer, cast(Prunable, self), prior, [], settings)

    def values(self) -> Tensor:
        return cast(Tensor, self.trainer.model.weight)

    def fold(self) -> None:
        """There are no gates to fold."""

    def shrink(self, prior: Prior) -> None:
        """The penalty needs no step of its own."""


def scaled_cholesky(matrix: Tensor, added: Tensor) -> tuple[Tensor, Tensor]:
    """The factor of `S (matrix + diag(added)) S`, which has a unit diagonal, and `diag(S)`.

    The scaling makes a fit independent of the units of the inputs.
    """
    diagonal = matrix.diagonal(0, 1, 2) + added
    scale = diagonal.rsqrt().where(diagonal > 0, 0)
    scaled = matrix * scale[:, None] * scale[:, :, None]
    scaled.diagonal(0, 1, 2).fill_(1 + JITTER)
    factor, failed = torch.linalg.cholesky_ex(scaled)
    factor[failed > 0] = torch.eye(scaled.shape[1], dtype=scaled.dtype)
    return factor, scale


def irreplaceable_curvature(matrix: Tensor, precision: Tensor) -> Tensor:
    """Each weight's curvature once the others have made up for its change, as far as their prior
    `precision` lets them. With it, the updates of a lone weight hold for a full covariance.
    """
    factor, scale = scaled_cholesky(matrix, precision)
    variance = torch.cholesky_inverse(factor).diagonal(0, 1, 2) * scale.square()
    return (1 / variance - precision).nan_to_num(0, 0, 0).clamp(min=0)
