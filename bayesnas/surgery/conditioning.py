"""A layer's Gaussian posterior, conditioned on some columns of its weight being zero.

With the precision `A (x) G`, and `B` the inverse of `A`, zeros in the columns `S` add
`tr(G W_S inv(B_SS) W_S^T) / 2` to the loss and move the weight by `-W_S inv(B_SS) B_S`.
All of it is done with `A` scaled to a unit diagonal, which float32 can factorise.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bayesnas.curvature.kronecker import Factors
from bayesnas.operators.channels.positions import Ids

# The prior shrinks correlations, and the more so the fewer rows there are for each column.
RIDGE, RIDGE_A_COLUMN = 0.002, 0.15
# A column with less than this share of the usual variance may only be quiet on these samples.
QUIET = 0.003
OUTPUT_RIDGE = 0.01
MOST_LEVERAGE = 0.7


@dataclass(frozen=True)
class Inputs:
    """One block of `A`: its columns of the weight, and their deviations and correlations."""

    span: slice
    deviation: Tensor
    correlation: Tensor
    rows: float  # that they were measured on

    def refitted(self, matrix: Tensor, lost: Tensor) -> Tensor:
        """These columns of a weight, reading the least-squares estimates of the `lost` ones."""
        kept, result = ~lost, matrix * ~lost
        if lost.any() and kept.any():
            rows = self.correlation[:, kept]
            wanted = rows[..., lost] @ (matrix * self.deviation[:, None])[..., lost].mT
            moved = torch.cholesky_solve(wanted, _root(rows[..., kept])).mT
            deviation = self.deviation[:, None, kept]
            result[..., kept] += (moved / deviation).where(deviation > 0, 0)
        return result


def input_blocks(factors: Factors, *, centred: bool) -> list[Inputs]:
    """`centred` is for a layer whose bias can take over the means."""
    gram, found = factors.inputs, []
    for span, block in zip(gram.spans, gram.blocks(centred=centred), strict=True):
        variance = block.diagonal(0, 1, 2)
        ridge = _ridge(variance.shape[1], rows := float(gram.rows))
        rounding = (1e-5 * gram.mean[:, span]).square()
        floor = QUIET * variance.clamp(min=0).median(1, keepdim=True).values + rounding
        found.append(Inputs(span, *_shrunk(block, ridge, floor), rows))
    return found


def whitened(factors: Factors, weight: Tensor) -> Tensor:
    """`[groups, inputs, outputs]`: the weight, in outputs for which `G` is the identity."""
    matrix, parts = factors.product.matrix(weight.detach()).to(factors.inputs.total), []
    for span, block in factors.outputs():
        deviation, correlation = _shrunk(block, OUTPUT_RIDGE, 0)
        parts.append(matrix[:, span].mT @ (deviation[..., None] * _root(correlation)))
    return torch.cat(parts, 2)


def _ridge(columns: int, rows: float) -> float:
    return RIDGE + RIDGE_A_COLUMN * columns / rows


def _shrunk(block: Tensor, ridge: float, floor: Tensor | float) -> tuple[Tensor, Tensor]:
    variance = block.diagonal(0, 1, 2).clamp(min=0)
    # Subnormal variances are too coarse to give correlations.
    scale = (variance * (1 + ridge) + floor + torch.finfo(block.dtype).tiny).rsqrt()
    block.mul_(scale[:, None]).mul_(scale[..., None]).diagonal(0, 1, 2).fill_(1)
    return variance.sqrt(), block


def _root(matrix: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(matrix).L


def _solved(root: Tensor, rows: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(root, rows, upper=False)


class Conditioned:
    """One block, as units go. `owners` has the unit of each column, or -1 where none can go.

    Every loss is doubled, as a gate's curvature is, and comes as an array over all `count` units.
    """

    def __init__(self, inputs: Inputs, whitened: Tensor, owners: Ids, count: int) -> None:
        order = np.argsort(owners, kind="stable")[(owners < 0).sum() :]
        self._owners, self._count = owners[order], count
        columns = self._placed(order, whitened)
        self._weight = (whitened[:, inputs.span] * inputs.deviation[..., None])[:, columns]
        self.unrepaired = np.zeros(count)
        """Each unit's loss if only the bias made up for it."""
        for units, block, weight in self._by_unit(inputs.correlation, columns):
            self.unrepaired[units] = _summed(block @ weight * weight)
        inverse = torch.cholesky_inverse(_root(inputs.correlation))
        self._inverse = inverse[:, columns[:, None], columns]
        ridge = _ridge(width := inverse.shape[1], inputs.rows)
        freedom = 1 - ridge / (1 + ridge) * float(inverse.diagonal(0, 1, 2).mean())
        self._leverage, self._staying = max(freedom, 0) / inputs.rows, width - len(order)

    @property
    def _optimism(self) -> float:
        """How much worse a refit does on new samples, by generalised cross-validation."""
        leverage = self._leverage * (self._staying + len(self._owners))
        return (1 - min(leverage, MOST_LEVERAGE)) ** -2

    def alone(self) -> np.ndarray:
        """Each unit's loss if it is the next to go."""
        losses = np.zeros(self._count)
        every = torch.arange(len(self._owners), device=self._weight.device)
        for units, block, weight in self._by_unit(self._inverse, every):
            if block.shape[-1] == 1:
                losses[units] = _summed(weight.square().sum(3, keepdim=True) / block)
            else:
                losses[units] = _summed(_solved(_root(block), weight).square())
        return losses * self._optimism

    def in_turn(self, units: Ids, *, remove: bool = False) -> np.ndarray:
        """The loss of each of `units` once those before it have gone."""
        ranks = np.full(self._count, len(units))
        ranks[units] = np.arange(len(units))
        order = np.argsort(own := ranks[self._owners], kind="stable")
        going, staying = np.split(order, [(own < len(units)).sum()])
        if not len(going):
            return np.zeros(self._count)
        gone, left = (self._placed(part, self._weight) for part in (going, staying))
        rows = self._inverse[:, gone]
        root = _root(rows[..., gone])
        errors = _solved(root, self._weight[:, gone])
        squares = self._optimism * _summed(errors.square())
        losses = np.bincount(self._owners[going], squares, self._count)
        if remove:
            links = _solved(root, rows[..., left])
            self._inverse = self._inverse[:, left][..., left].baddbmm_(links.mT, links, alpha=-1)
            self._weight = self._weight[:, left].baddbmm_(links.mT, errors, alpha=-1)
            self._owners = self._owners[staying]
        return losses

    def _by_unit(self, matrix: Tensor, columns: Tensor) -> Iterator[tuple[Ids, Tensor, Tensor]]:
        """Units with equally many columns, their blocks of `matrix`, and their weights."""
        units, starts, sizes = np.unique(self._owners, return_index=True, return_counts=True)
        for size in np.unique(sizes):
            own = self._placed(starts[sizes == size, None] + np.arange(size), matrix)
            there = columns[own]
            block = matrix[:, there[..., None], there[:, None]]
            yield units[sizes == size], block, self._weight[:, own]

    @staticmethod
    def _placed(indices: Ids, like: Tensor) -> Tensor:
        return torch.from_numpy(indices).to(like.device)


def _summed(values: Tensor) -> np.ndarray:
    """Over all axes but the second."""
    return values.sum([0, *range(2, values.dim())]).double().cpu().numpy()
