"""Factors and inverses of many small, badly scaled Gauss-Newton matrices."""

import torch
from torch import Tensor

JITTER = 1e-13  # of a matrix scaled to a unit diagonal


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
