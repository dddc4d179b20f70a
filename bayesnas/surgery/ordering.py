"""The order in which units should go, and what each costs once the repair has made up for it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from bayesnas.kernels.cpu_products import one_off_products
from bayesnas.operators.channels.positions import Ids
from bayesnas.surgery.conditioning import Conditioned, Inputs

ROUND_SHARE = 1 / 8  # of a group's remaining units go at once
# The factors take a unit's activity and its effect to be independent, and its gate's curvature
# does not. That is noisier, so the two meet half way, and tiny shares of either count for little.
GATE_POWER, GATE_FLOOR = 0.5, 0.1
LEAST_SHARE_LEFT = 0.02


@dataclass(frozen=True)
class Reader:
    """A block of a layer's inputs, with the unit of each column; -1 where none can go."""

    layer: str
    inputs: Inputs
    owners: Ids
    gates: np.ndarray | None  # the curvature of each unit's gate in this block, if measured
    convolves: bool
    reads_sequences: bool = False


def unit_losses(
    groups: Sequence[Ids],
    readers: Sequence[Reader],
    whitened: Mapping[str, Tensor],
    count: int,
    share: float = ROUND_SHARE,
) -> np.ndarray:
    """Twice the loss that each unit adds when the cheaper ones of its group have gone before it.

    Of two equal channels, one costs nothing and the other as much as both.
    """
    losses = np.zeros(count)
    for own_groups, own in _linked(groups, readers, count):
        with one_off_products(share * max(len(reader.owners) for reader in own) ** 3):
            blocks = [Conditioned(r.inputs, whitened[r.layer], r.owners, count) for r in own]
            factors = np.ones(count)
            for units in own_groups:
                factors[units] = _corrections(units, own, blocks)
            ordered = _greedily(own_groups, blocks, factors, share)
        del blocks
        for units, found in ordered:
            # Rounding can spoil the last few of a layer whose inputs are nearly all alike.
            worst = found[np.isfinite(found)].max(initial=0)
            rising = isotonic_regression(np.nan_to_num(found, nan=worst, posinf=worst).clip(0)).x
            if any(r.reads_sequences and np.isin(r.owners, units).any() for r in own):
                rising *= _steepening(len(units))
            losses[units] = rising * np.linspace(1, 1.001, len(units))  # so that ties keep order
    return losses


def _steepening(count: int) -> np.ndarray:
    """In a transformer, the blocks make up for each other until they are cut too, so a deep cut
    costs more than its curvature says. Each loss is divided by the share of the group that is left.
    """
    return 1 / np.maximum(1 - np.arange(count) / count, LEAST_SHARE_LEFT)


def _linked(
    groups: Sequence[Ids], readers: Sequence[Reader], count: int
) -> Iterator[tuple[list[Ids], list[Reader]]]:
    """The groups that have readers in common, which must be ordered together."""
    group_of = np.full(count, -1)
    for index, units in enumerate(groups):
        group_of[units] = index
    pairs = [
        (group, len(groups) + index)
        for index, reader in enumerate(readers)
        for group in np.unique(group_of[reader.owners[reader.owners >= 0]])
    ]
    if not pairs:
        return
    size = len(groups) + len(readers)
    links = coo_array((np.ones(len(pairs)), tuple(np.array(pairs).T)), (size, size))
    parts = connected_components(links, directed=False)[1]
    for part in np.intersect1d(parts[: len(groups)], parts[len(groups) :]):
        yield (
            list(compress(groups, parts[: len(groups)] == part)),
            list(compress(readers, parts[len(groups) :] == part)),
        )


def _corrections(
    units: Ids, readers: Sequence[Reader], blocks: Sequence[Conditioned]
) -> np.ndarray | float:
    measured, predicted, convolved = np.zeros(len(units)), np.zeros(len(units)), False
    for reader, block in zip(readers, blocks, strict=True):
        if reader.gates is not None and block.unrepaired[units].any():
            measured += reader.gates[units]
            predicted += block.unrepaired[units]
            convolved |= reader.convolves
    if not (measured.sum() > 0 and predicted.sum() > 0):
        return 1.0
    ours, theirs = (x / x.mean() + GATE_FLOOR for x in (measured, predicted))
    # `G` takes positions to be independent, but neighbouring pixels err alike, and that adds up.
    level = measured.sum() / predicted.sum() if convolved else 1
    return level * (ours / theirs) ** GATE_POWER


def _greedily(
    groups: Sequence[Ids], blocks: Sequence[Conditioned], factors: np.ndarray, share: float
) -> list[tuple[Ids, np.ndarray]]:
    """Each group's units in the order of their removal, with their losses."""

    def in_turn(chosen: list[Ids], losses: np.ndarray, remove: bool = False) -> np.ndarray:
        units = _cheapest(np.concatenate(chosen), losses)
        return factors * sum(block.in_turn(units, remove=remove) for block in blocks)

    left, orders, found = list(groups), [[units[:0]] for units in groups], np.zeros(len(factors))
    while any(counts := [int(np.ceil(share * len(units))) for units in left]):
        losses = factors * sum(block.alone() for block in blocks)
        if sum(counts) > 1:
            # Two units that stand in for each other both look cheap, until one has gone.
            going = [_cheapest(u, losses)[: 2 * n] for u, n in zip(left, counts, strict=True)]
            losses = in_turn(going, losses)
        else:
            going = left
        going = [_cheapest(units, losses)[:n] for units, n in zip(going, counts, strict=True)]
        found += in_turn(going, losses, remove=True)
        for index, units in enumerate(going):
            orders[index].append(units)
            left[index] = left[index][~np.isin(left[index], units)]
    return [(units := np.concatenate(order), found[units]) for order in orders]


def _cheapest(units: Ids, losses: np.ndarray) -> Ids:
    return units[np.argsort(losses[units], kind="stable")]
