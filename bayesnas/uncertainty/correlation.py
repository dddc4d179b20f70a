"""The Gaussian over one layer's weight and bias, from its Kronecker factors.

With each column in units of its prior deviation, the precision is `I + N A (x) G`, which is
diagonal in the eigenvectors of `A` and `G`. The bias is a last column, whose input is always 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bayesnas.bayes.posterior import prior_variance
from bayesnas.curvature.kronecker import Factors
from bayesnas.operators.channels.flow import Layer
from bayesnas.uncertainty.layers import own_tensors


@dataclass(frozen=True, eq=False)
class Correlation:
    """Matrices are `[groups, outputs, inputs]`. A basis is a list of blocks on the diagonal."""

    names: list[str]  # of the weight, and of the bias if it has a column
    shape: torch.Size  # of the weight, with its inputs on axis 1
    in_axis: int
    row_basis: list[Tensor]
    column_basis: list[Tensor]
    deviations: Tensor  # along the eigenvectors
    marginals: Tensor  # the deviation of each entry

    def draw(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Each entry has a variance of 1. The root is the symmetric one, so that a draw does not
        depend on which eigenvectors the solver picked."""
        noise = torch.randn(self.deviations.shape, generator=generator, device=generator.device)
        bases = self.row_basis, self.column_basis
        inverses = ([block.mT for block in basis] for basis in bases)
        along = _turned(noise.to(self.deviations), *inverses) * self.deviations
        return self.tensors(_turned(along, *bases) / self.marginals)

    def tensors(self, matrix: Tensor) -> dict[str, Tensor]:
        weight, bias = matrix.tensor_split([self.shape[1:].numel()], 2)
        parts = weight.reshape(self.shape).movedim(1, self.in_axis), bias.flatten()
        return dict(zip(self.names, parts, strict=False))


def layer_posterior(
    layer: Layer, factors: Factors, weights: Mapping[str, Tensor], samples: int, prior: float
) -> tuple[Correlation, dict[str, Tensor]]:
    """And the variance of each weight. `prior` multiplies each tensor's mean square."""
    names, mean = own_tensors(layer, weights), factors.inputs.mean
    priors = [prior * prior_variance(weights[name].detach().to(mean)) for name in names]
    columns = torch.cat([priors[0].expand(mean.shape[1]), *(value[None] for value in priors[1:])])
    inputs = list(factors.inputs.blocks(centred=False))
    if len(names) > 1:
        inputs[-1] = _with_ones(inputs[-1], mean[:, factors.inputs.spans[-1]])
    units = columns.sqrt().split([block.shape[1] for block in inputs])
    a, column_basis = _eigen(
        [u[:, None] * block * u for u, block in zip(units, inputs, strict=True)]
    )
    g, row_basis = _eigen([block for _, block in factors.outputs()])

    shares = 1 / (1 + samples * g[:, :, None] * a[:, None])
    squares = ([block.square() for block in basis] for basis in (row_basis, column_basis))
    marginals, axis = _turned(shares, *squares), layer.weight_in_axis
    shape = weights[names[0]].movedim(axis, 1).shape
    found = Correlation(
        names, shape, axis, row_basis, column_basis, shares.sqrt(), marginals.sqrt()
    )
    variances = found.tensors(marginals * columns)
    return found, {name: value * (weights[name] != 0) for name, value in variances.items()}


def _with_ones(moments: Tensor, mean: Tensor) -> Tensor:
    """The second moment of rows that have a 1 appended."""
    last = torch.cat([mean, mean.new_ones(len(mean), 1)], 1)
    return torch.cat([torch.cat([moments, mean[:, None]], 1), last[..., None]], 2)


def _eigen(blocks: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    values, vectors = [], []
    for block in blocks:
        # Float32 may not converge on a singular factor, and Apple's GPUs have no float64.
        found = torch.linalg.eigh((block if block.is_cuda else block.cpu()).double())
        values.append(found.eigenvalues.clamp(min=0).to(block))
        vectors.append(found.eigenvectors.to(block))
    return torch.cat(values, 1), vectors


def _turned(matrix: Tensor, rows: Sequence[Tensor], columns: Sequence[Tensor]) -> Tensor:
    """`rows @ matrix @ columns^T`."""
    for basis in rows, columns:
        parts = matrix.split([block.shape[1] for block in basis], 1)
        matrix = torch.cat([block @ part for block, part in zip(basis, parts, strict=True)], 1).mT
    return matrix
