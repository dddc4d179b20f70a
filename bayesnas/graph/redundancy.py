"""How much of each channel that a layer reads is a linear function of the others."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesnas.graph.coupling import FIXED, Coupling
from bayesnas.graph.flow import Layer
from bayesnas.graph.nodes import CONVOLUTIONS, is_private_state, op_name
from bayesnas.graph.units import Mask

# The work grows with the cube of these two.
MOST_CHANNELS = 4096
MOST_PATCH_VALUES = 1024
ENOUGH_PATCHES = 8192
LEAST_SAMPLES = 16


def can_refit(layer: Layer, args: Sequence[Any]) -> bool:
    """Whether every filter reads every channel, with a weight that no other layer shares."""
    channels = args[0].shape[layer.data_axis]
    ungrouped = channels == args[1].shape[layer.weight_in_axis]
    return ungrouped and channels <= MOST_CHANNELS and is_private_state(layer.weight)


class Regression:
    """The statistics of what a layer reads, from the arguments of one call.

    A narrow convolution reads patches, so a channel's neighbours help to explain it. For other
    layers a channel has one tap, and only the same position helps.
    """

    def __init__(self, layer: Layer, args: Sequence[Any]) -> None:
        x, weight = args[:2]
        self._axis, self._shape = (
            layer.weight_in_axis,
            weight.movedim(layer.weight_in_axis, 1).shape,
        )
        channels, taps = self._shape[1], self._shape[2:].numel()
        if (
            op_name(layer.node) in CONVOLUTIONS
            and taps > 1
            and channels * taps <= MOST_PATCH_VALUES
        ):
            rows, self._taps = _patches(layer, args), taps
        else:
            rows, self._taps = x.movedim(layer.data_axis, -1).flatten(0, -2).float(), 1
        # [filters, further positions in the kernel, channels, taps]
        self._weight = weight.movedim(self._axis, 1).double()
        self._weight = self._weight.reshape(len(self._weight), channels, -1, self._taps).transpose(
            1, 2
        )

        samples, values = rows.shape
        self._mean = rows.mean(0)
        rows = rows - self._mean
        covariance = (rows.t() @ rows).double() / samples
        self._deviation = covariance.diagonal().sqrt()
        varies = self._deviation > 1e-4 * self._deviation.max()
        self._scale = self._deviation.reciprocal().where(varies, 0)
        # The fewer the samples, the less the correlations are trusted.
        trust = 1 / (1.003 + values / (4 * samples))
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


class Novelty:
    """The share of each unit's effect that neither a constant nor better units can give.

    Of two equal channels, the one with the higher score gets all the credit.
    """

    def __init__(self, coupling: Coupling, exists: Mask, scores: Tensor) -> None:
        self._coupling, self._exists = coupling, exists
        self._scores = np.append(scores.cpu().numpy(), np.inf)
        self._sums, self._counts = np.zeros((2, len(exists)))

    def add(self, layer: Layer, args: Sequence[Any]) -> None:
        units = self._coupling.columns(layer)
        units = units[self._exists[units]]
        if (units == FIXED).all() or not can_refit(layer, args):
            return
        order = np.argsort(-self._scores[units], kind="stable")
        shares = Regression(layer, args).unexplained(torch.from_numpy(order)).cpu().numpy()
        parents = self._coupling.parents[units[order]]
        # A feature speaks for its channel. A branch has no share of its own.
        for owners in units[order], parents:
            np.add.at(self._sums, owners, shares)
            np.add.at(self._counts, owners, 1)

    def shares(self) -> Tensor:
        """The mean over each unit's readers; 1 where none can be refitted."""
        means = np.divide(
            self._sums, self._counts, np.ones_like(self._sums), where=self._counts > 0
        )
        return torch.from_numpy(means[:-1]).float()


def _patches(layer: Any, args: Sequence[Any]) -> Tensor:
    """`[patches, channels * taps]`, cut out by the layer's own operator with one-hot filters."""
    x, weight, _, *options = args
    kernel = weight.shape[2:]
    filters = torch.eye(kernel.numel()).to(x).view(-1, 1, *kernel)

    def of(samples: Tensor) -> Tensor:
        planes = layer.node.target(samples.reshape(-1, 1, *x.shape[2:]), filters, None, *options)
        return planes.reshape(len(samples), weight[0].numel(), -1).transpose(1, 2).flatten(0, 1)

    patches = of(x[: max(LEAST_SAMPLES, ENOUGH_PATCHES // len(of(x[:1])))])
    return patches[:: max(1, len(patches) // ENOUGH_PATCHES) | 1].float()
