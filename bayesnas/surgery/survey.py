"""One pass over calibration batches that says what each unit is worth, and how to repair a cut."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesnas.curvature.kronecker import MOST_ENTRIES, Factors, kronecker_factors
from bayesnas.curvature.stream import Estimator
from bayesnas.errors import UserError
from bayesnas.modules import named_tensors
from bayesnas.surgery.conditioning import Inputs, input_blocks, whitened
from bayesnas.surgery.means import BranchMeans
from bayesnas.surgery.ordering import Reader, unit_losses
from bayesnas.surgery.prunable import Prunable
from bayesnas.surgery.removal import branch_importance, removal_losses
from bayesnas.surgery.repair import Repair, carrier
from bayesnas.surgery.sites import by_sample
from bayesnas.task import Batch


class Survey(NamedTuple):
    """`importance` is twice the loss that each unit's removal adds, as a gate's curvature is."""

    importance: Tensor
    repair: Repair


@dataclass(frozen=True)
class Surveyor:
    """`average` replaces tensors by their mean over all ranks."""

    estimator: Estimator
    most_entries: int = MOST_ENTRIES
    average: Callable[[Sequence[Tensor]], None] = lambda tensors: None

    def __call__(
        self, network: Prunable, batches: Iterable[Batch], samples: int, trials: Sequence[Batch]
    ) -> Survey:
        """`batches` have about so many `samples`. Branches are removed for a trial on `trials`."""
        model, sites, task = network.model, network.sites, self.estimator.task
        layers = {name: site.layer for name, site in sites.layers.items() if site.calls}
        branches, gates = BranchMeans(network.coupling, sites, task), _Gates(network)
        with branches.watching(model):
            factors = kronecker_factors(
                model,
                layers,
                branches.noting(batches),
                samples,
                self.estimator,
                self.most_entries,
                gates.add,
            )
        tensors, readers = named_tensors(model), list[Reader]()
        means, inputs, weights = {}, {}, {}
        for name in layers:
            found = factors.pop(name)  # its memory goes to the blocks that are made from it
            found.average(self.average)
            centred = carrier(model, tensors, sites.layers[name], network.adds_biases) is not None
            means[name], inputs[name] = found.inputs.mean, input_blocks(found, centred=centred)
            weights[name] = whitened(found, tensors[name])
            if not (weights[name].isfinite().all() and means[name].isfinite().all()):
                raise UserError(
                    "The curvature is not finite: check the data for NaNs, or lower lr."
                )
            readers += gates.readers(name, found, inputs[name])

        free = (network.keep & ~network.locked).numpy()
        groups = [g.units.numpy()[free[g.units]] for g in network.groups if g.kind != "branch"]
        losses = unit_losses([units for units in groups if len(units)], readers, weights, len(free))
        constants = branches.means.found()
        tried = {unit: mean for unit, mean in constants.items() if free[unit]}
        measured = removal_losses(model, network.coupling, tried, task, trials, samples)
        for unit, loss in measured.items():
            losses[unit] = branch_importance(
                loss, [losses[u] for u in _inner(network, unit, groups)]
            )
        importance = torch.from_numpy(np.where(free, losses, losses.max())).float()
        self.average([importance := importance.to(next(iter(means.values())).device)])
        repair = Repair(network.coupling, sites, means, inputs, constants, network.adds_biases)
        return Survey(importance.cpu(), repair)


def _inner(network: Prunable, branch: int, groups: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """The groups that only layers in this branch read."""
    outside, coupling = np.zeros(len(network.keep) + 1, dtype=bool), network.coupling
    for name, site in network.sites.layers.items():
        if not coupling.branches[branch].holds(name):
            outside[site.units] = outside[coupling.parents[site.units]] = True
    return (units for units in groups if len(units) and not outside[units].any())


class _Gates:
    """The curvature of a gate on each unit's deviation from its mean, in each layer that reads it.

    A linear layer that reads a flattened map has two kinds of unit: features, and their channels.
    """

    def __init__(self, network: Prunable) -> None:
        self._sites, parents = network.sites.layers, network.coupling.parents
        free = np.append((network.keep & ~network.locked).numpy(), False)
        self._count = len(network.keep)
        self._owners = {
            name: [np.where(free[u], u, -1) for u in (s.units, parents[s.units]) if free[u].any()]
            for name, s in self._sites.items()
        }
        self._squares: dict[tuple[str, int], Tensor] = {}

    def add(self, name: str, factors: Factors, x: Tensor, vector: Tensor, samples: int) -> None:
        site, exact = self._sites[name], factors.inputs.total.dtype
        x, vector = x.movedim(site.axis, -1), vector.movedim(site.axis, -1)
        mean = x.flatten(0, -2).mean(0) if factors.convolves else factors.inputs.mean[0]
        products = ((x - mean) * vector).to(exact).movedim(-1, site.axis)
        sums = by_sample(products, site.layout, site.axis, samples)
        sums = sums.view(len(sums), factors.product.groups, -1).sum(1)
        for kind, owners in enumerate(self._owners[name]):
            units, index = np.unique(owners, return_inverse=True)
            totals = sums.new_zeros(len(sums), len(units))
            totals.index_add_(1, torch.from_numpy(index).to(sums.device), sums)
            self._squares[name, kind] = self._squares.get((name, kind), 0) + totals.square().sum(0)

    def readers(self, name: str, factors: Factors, blocks: Sequence[Inputs]) -> Iterator[Reader]:
        for kind, owners in enumerate(self._owners[name]):
            columns = owners.repeat(factors.product.taps)
            for block in blocks:
                gates = self._in_block(self._squares.get((name, kind)), columns, block, factors)
                yield Reader(name, block, columns[block.span], gates, factors.convolves)

    def _in_block(
        self, squares: Tensor | None, columns: np.ndarray, block: Inputs, factors: Factors
    ) -> np.ndarray | None:
        """A unit's curvature is shared out among its blocks by their numbers of its columns."""
        if squares is None:
            return None
        _, index, sizes = np.unique(columns, return_inverse=True, return_counts=True)
        shares = (squares.double().cpu().numpy() / sizes / factors.samples)[index]
        return np.bincount(columns[block.span] + 1, shares[block.span], self._count + 1)[1:]
