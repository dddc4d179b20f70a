"""One pass over calibration batches that says what each unit is worth, and how to repair a cut."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayesnas.curvature.kronecker import MOST_ENTRIES, kronecker_factors
from bayesnas.curvature.stream import Estimator
from bayesnas.errors import UserError
from bayesnas.kernels.cpu_products import fast_products
from bayesnas.modules import named_tensors
from bayesnas.surgery.conditioning import input_blocks, whitened
from bayesnas.surgery.means import BranchMeans
from bayesnas.surgery.ordering import ROUND_SHARE, Reader, unit_losses
from bayesnas.surgery.prunable import Prunable
from bayesnas.surgery.readers import Readers
from bayesnas.surgery.removal import branch_importance, removal_losses
from bayesnas.surgery.repair import Repair, carrier
from bayesnas.task import Batch

LEAST_SAMPLES, LEAST_VALUES = 32, 2**14  # smaller batches take little memory, and are slow in parts


class Survey(NamedTuple):
    """`importance` is twice the loss that each unit's removal adds, as a gate's curvature is."""

    importance: Tensor
    repair: Repair


@dataclass(frozen=True)
class Surveyor:
    """`average` replaces tensors by their mean over all `ranks`."""

    estimator: Estimator
    most_entries: int = MOST_ENTRIES
    average: Callable[[Sequence[Tensor]], None] = lambda tensors: None
    ranks: int = 1
    branch_share: float = 1.0  # of the loss in a branch's trial, that counts
    round_share: float = ROUND_SHARE

    @fast_products()
    def __call__(
        self, network: Prunable, batches: Iterable[Batch], samples: int, trials: Sequence[Batch]
    ) -> Survey:
        """`batches` have about so many `samples`. Branches are removed for a trial on `trials`."""
        model, sites, task = network.model, network.sites, self.estimator.task
        layers = {name: site.layer for name, site in sites.layers.items() if site.calls}
        tensors, free = named_tensors(model), (network.keep & ~network.locked).numpy()
        centred = {
            name: carrier(model, tensors, sites.layers[name], network.adds_biases) is not None
            for name in layers
        }
        branches = BranchMeans(network.coupling, sites, task)
        reading = Readers(sites, network.coupling.parents, free, centred)
        with branches.watching(model):
            factors = kronecker_factors(
                model,
                layers,
                branches.noting(_halved(batches) if task.likelihood else batches),
                samples,
                self.estimator,
                self.most_entries,
                reading.add,
            )
        means, inputs, weights, readers = {}, {}, {}, list[Reader]()
        for name in layers:
            found = factors.pop(name)  # its memory goes to the blocks that are made from it
            if self.ranks > 1:  # all then find one order, and agree on which of two twins is free
                found.average(self.average, self.ranks)
                reading.average(name, found, self.average, self.ranks)
            means[name] = found.inputs.mean
            inputs[name] = input_blocks(found, centred=centred[name])
            weights[name] = whitened(found, tensors[name])
            if not (weights[name].isfinite().all() and means[name].isfinite().all()):
                raise UserError(
                    "The curvature is not finite: check the data for NaNs, or lower lr."
                )
            readers += reading.of(name, found, inputs[name])
            del found

        whole = (group.units.numpy() for group in network.groups if group.kind != "branch")
        groups = [units[free[units]] for units in whole if free[units].any()]
        losses = unit_losses(groups, readers, weights, len(free), self.round_share)
        constants = branches.means.found()
        tried = {unit: mean for unit, mean in constants.items() if free[unit]}
        measured = removal_losses(model, network.coupling, tried, task, trials, samples)
        for unit, loss in measured.items():
            losses[unit] = branch_importance(
                self.branch_share * loss, [losses[u] for u in _inner(network, unit, groups)]
            )
        importance = torch.from_numpy(np.where(free, losses, losses.max(initial=0))).float()
        self.average([importance := importance.to(next(iter(tensors.values())).device)])
        repair = Repair(network.coupling, sites, means, inputs, constants, network.adds_biases)
        return Survey(importance.cpu(), repair)


def _halved(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Measuring holds twice the activations that a training step does."""
    for batch in batches:
        rows, values = range(batch.samples), sum(x.numel() for x in batch.inputs())
        if len(rows) >= LEAST_SAMPLES and values >= LEAST_VALUES and batch.joins(batch):
            yield from (batch.take(rows[start::2]) for start in (0, 1))
        else:
            yield batch


def _inner(network: Prunable, branch: int, groups: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """The groups that only layers in this branch read."""
    outside, coupling = np.zeros(len(network.keep) + 1, dtype=bool), network.coupling
    for name, site in network.sites.layers.items():
        if not coupling.branches[branch].holds(name):
            outside[site.units] = outside[coupling.parents[site.units]] = True
    return (units for units in groups if not outside[units].any())
