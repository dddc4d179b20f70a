"""Which units each layer reads, and the curvature of a gate on each of them in that layer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bayesnas.curvature.kronecker import Factors
from bayesnas.operators.channels.positions import Ids
from bayesnas.surgery.conditioning import Inputs
from bayesnas.surgery.means import Means
from bayesnas.surgery.ordering import Reader
from bayesnas.surgery.sites import Sites, by_sample
from bayesnas.surgery.units import Mask


@dataclass
class _Gates:
    """`owners` has the unit of each of a layer's channels, and `index` its place in `squares`."""

    owners: Ids
    index: Tensor
    squares: Tensor


class Readers:
    """In a `centred` layer, whose bias takes over the means, a gate is on a unit's deviation.

    A linear layer that reads a flattened map has two kinds of unit: features, and their channels.
    """

    def __init__(self, sites: Sites, parents: Ids, free: Mask, centred: Mapping[str, bool]) -> None:
        self._sites, self._parents, self._centred = sites.layers, parents, centred
        self._free, self._means = np.append(free, False), Means()
        self._found: dict[str, list[_Gates]] = {}
        self._sequences: set[str] = set()

    def add(self, name: str, factors: Factors, x: Tensor, vector: Tensor, samples: int) -> None:
        site, exact = self._sites[name], factors.inputs.total.dtype
        x, vector = x.movedim(site.axis, -1), vector.movedim(site.axis, -1)
        if not factors.convolves and x.shape[:-1].numel() > samples:
            self._sequences.add(name)
        if self._centred[name]:
            x = x - self._mean(name, factors, x)
        products = (x * vector).to(exact).movedim(-1, site.axis)
        sums = by_sample(products, site.layout, site.axis, samples)
        sums = sums.view(len(sums), factors.product.groups, -1).sum(1)
        for gates in self._gates(name, factors):
            totals = sums.new_zeros(len(sums), len(gates.squares))
            gates.squares += totals.index_add_(1, gates.index, sums).square().sum(0)

    def average(
        self,
        name: str,
        factors: Factors,
        over_ranks: Callable[[Sequence[Tensor]], None],
        ranks: int,
    ) -> None:
        for gates in self._gates(name, factors):
            over_ranks([gates.squares])
            gates.squares *= ranks

    def of(self, name: str, factors: Factors, blocks: Sequence[Inputs]) -> Iterator[Reader]:
        """A unit's curvature is shared out among its blocks by their numbers of its columns."""
        for gates in self._gates(name, factors):
            columns = gates.owners.repeat(factors.product.taps)
            _, index, sizes = np.unique(columns, return_inverse=True, return_counts=True)
            squares = gates.squares.double().cpu().numpy()
            shares = (squares / sizes / max(factors.samples, 1))[index]
            for block in blocks:
                owners = columns[block.span]
                own = np.bincount(owners + 1, shares[block.span], len(self._free))[1:]
                kind = factors.convolves, name in self._sequences
                yield Reader(name, block, owners, own if squares.any() else None, *kind)

    def _mean(self, name: str, factors: Factors, x: Tensor) -> Tensor:
        """Over all batches so far: about a lone image's own mean, pooling would hide a channel."""
        if not factors.convolves:
            return factors.inputs.mean[0]
        self._means.add(name, x.flatten(0, -2))
        return self._means.of(name)

    def _gates(self, name: str, factors: Factors) -> list[_Gates]:
        if name not in self._found:
            units, like, self._found[name] = self._sites[name].units, factors.inputs.total, []
            for kind in units, self._parents[units]:
                if self._free[kind].any():
                    owners = np.where(self._free[kind], kind, -1)
                    distinct, index = np.unique(owners, return_inverse=True)
                    places = torch.from_numpy(index).to(like.device)
                    self._found[name].append(_Gates(owners, places, like.new_zeros(len(distinct))))
        return self._found[name]
