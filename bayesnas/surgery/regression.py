"""How much of each channel that a layer reads is a linear function of the others."""

import torch
from torch import Tensor

from bayesnas.surgery.moments import InputMoments


class Regression:
    def __init__(self, moments: InputMoments, weight: Tensor, weight_in_axis: int) -> None:
        self._axis, self._taps = weight_in_axis, moments.taps
        weight = weight.detach().movedim(weight_in_axis, 1)
        self._shape = weight.shape
        # [filters, further positions in the kernel, channels, taps]
        self._weight = weight.double().reshape(*weight.shape[:2], -1, self._taps).transpose(1, 2)

        self._mean, covariance = moments.centred()
        self._deviation = covariance.diagonal().clamp(min=0).sqrt()
        varies = self._deviation > 1e-4 * self._deviation.max()
        self._scale = self._deviation.reciprocal().where(varies, 0)
        # The fewer the samples, the less the correlations are trusted.
        trust = 1 / (1.003 + len(covariance) / (4 * moments.rows))
        self._correlation = (
            covariance * self._scale * self._scale[:, None] * trust
        ).fill_diagonal_(1)

    def refitted(self, lost: Tensor) -> Tensor:
        """The weight that reads, in place of the `lost` channels, their least-squares estimates."""
        lost = lost.to(self._mean.device).repeat_interleave(self._taps)
        kept, columns = ~lost, self._weight.flatten(2)
        correlation = self._correlation[kept]
        slopes = torch.linalg.solve(correlation[:, kept], correlation[:, lost])
        slopes *= self._deviation[lost] * self._scale[kept, None]
        result = torch.zeros_like(columns)
        result[..., kept] = columns[..., kept] + columns[..., lost] @ slopes.t()
        result = result.reshape(self._weight.shape).transpose(1, 2)
        return result.reshape(self._shape).movedim(1, self._axis)

    def unexplained(self, order: Tensor) -> Tensor:
        """For each channel in `order`, the share of its output that those before it cannot give."""
        order, taps = order.to(self._mean.device), self._taps
        values = (order[:, None] * taps + torch.arange(taps, device=order.device)).flatten()
        correlation = self._correlation[values][:, values]
        weight = self._weight.flatten(0, 1).transpose(0, 1)[order]
        scaled = weight * self._deviation.view(-1, 1, taps)[order]

        def blocks(matrix: Tensor) -> Tensor:
            return matrix.reshape(len(order), taps, -1, taps).diagonal(0, 0, 2).movedim(2, 0)

        left = (scaled @ blocks(torch.linalg.cholesky_ex(correlation).L)).square().sum((1, 2))
        varying = (scaled @ blocks(correlation) * scaled).sum((1, 2))
        constant = (weight * self._mean.view(-1, 1, taps)[order]).sum(2).square().sum(1)
        return (left / (varying + constant)).nan_to_num(0)
