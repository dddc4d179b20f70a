"""The removable units of a network, and which sets of them can be kept."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import gcd
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import _pytree as pytree

from bayesnas.graph.nodes import describe
from bayesnas.operators.channels.positions import Ids
from bayesnas.surgery.coupling import FIXED, Coupling

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Group:
    """Units that lie in the same tensors, such as one layer's filters or one residual stream."""

    name: str
    kind: Literal["channels", "features", "branch"]
    units: Tensor
    channels_per_unit: int
    """More than 1 for attention heads and for the groups of a convolution."""


@dataclass(frozen=True)
class Proportion:
    """Groups that all keep the same share of their units: one of `levels`, out of `whole`."""

    groups: Sequence[Group]
    whole: int
    levels: Sequence[int]  # rising, up to `whole`

    def level(self, exists: Mask) -> int:
        """The lowest that has room for the units that exist."""
        shares = ((int(exists[g.units.numpy()].sum()), len(g.units)) for g in self.groups)
        needed = max(-(-count * self.whole // size) for count, size in shares)
        return self.levels[bisect_left(self.levels, needed)]

    def count(self, group: Group, level: int) -> int:
        return len(group.units) * level // self.whole


class Units:
    def __init__(self, coupling: Coupling, balanced: Sequence[Sequence[Ids]]) -> None:
        """`balanced` has the units of axes that must stay equally long, beyond the operators'."""
        self._coupling = coupling
        self._lineages = coupling.lineages()
        self._axes = self._distinct_axes()
        self.groups = self._find_groups()
        ruled = [list(map(coupling.units, axes)) for axes in coupling.flow.balanced.values()]
        self.balanced = _distinct_sets([*ruled, *balanced])
        self.proportions: list[Proportion] = []
        self.locked = np.zeros(len(self) + 1, dtype=bool)
        """The units that the model's class cannot do without."""
        self.least: dict[Group, int] = {}
        self._reasons: dict[int, str] = {}

    def lock(self, units: Ids, reason: str) -> None:
        units = units[(units != FIXED) & ~self.locked[units]]
        self.locked[units] = True
        self._reasons |= dict.fromkeys(units.tolist(), reason)

    def balance(self, sets: Sequence[Sequence[Ids]]) -> None:
        """Keep the axes of each set equally long too."""
        self.balanced = _distinct_sets([*self.balanced, *sets])

    def left_whole(self) -> dict[str, str]:
        """Why, for each layer none of whose outputs can be removed."""
        coupling, found = self._coupling, {}
        for layer in coupling.layers:
            free = (units := coupling.outputs(layer))[units != FIXED]
            if not len(free):
                found[layer.name] = coupling.flow.ties.reason(coupling.flow.outputs(layer))
            elif self.locked[free].all():
                found[layer.name] = self._reasons[free[0]]
        return found

    def trial_cut(self, groups: Sequence[Group], stays: Callable[[Group], int]) -> Mask:
        """A legal cut of these groups alone, to about so many units each."""
        keep, everything = torch.ones(2, len(self), dtype=torch.bool)
        scores = torch.rand(len(self), generator=torch.Generator().manual_seed(0))
        for group in groups:
            keep[group.units[scores[group.units].argsort(descending=True)[stays(group) :]]] = False
        return self.existing(self.legalise(keep, scores, 1, everything))

    def __len__(self) -> int:
        return self._coupling.count

    def existing(self, keep: Tensor) -> Mask:
        """`keep` less the units whose parent is gone, with a last entry for `FIXED`."""
        if keep.shape != (len(self),) or keep.dtype != torch.bool:
            raise ValueError(f"keep must be {len(self)} booleans, not {keep.dtype} {keep.shape}")
        return np.logical_and.reduce(np.append(keep.cpu().numpy(), True)[self._lineages])

    def emptied(self, exists: Mask) -> str | None:
        """The first operator that would be left with no channels."""
        for units, branch, name in self._axes:
            if exists[branch] and not exists[units].any():
                return name
        return None

    def legalise(self, keep: Tensor, scores: Tensor, multiple: int, available: Tensor) -> Tensor:
        allowed, locked = self.existing(available), torch.from_numpy(self.locked[:-1])
        exists = self.existing(keep.cpu() | locked) & allowed
        rank = np.append(scores.detach().cpu().double().nan_to_num().numpy(), 0)
        parents = self._coupling.parents

        def restore_best(candidates: Ids, count: int) -> bool:
            candidates = candidates[allowed[candidates] & ~exists[candidates]]
            best = candidates[np.argsort(-rank[candidates], kind="stable")[:count]]
            exists[best] = exists[parents[best]] = True
            return len(best) > 0

        exists &= self._still_read(exists) | self.locked
        # From the output back, so that a restored feature brings the channel that it needs.
        for units, branch, _ in reversed(self._axes):
            if exists[branch] and not exists[units].any():
                fed = units[exists[parents[units]] & allowed[units]]
                restore_best(fed if len(fed) else units, 1)
        for group in self.groups:
            units = group.units.numpy()
            step = multiple // gcd(multiple, group.channels_per_unit)
            if 0 < (width := exists[units].sum()) < self.least.get(group, 1):
                restore_best(units, self.least[group] - width)
                width = exists[units].sum()
            wide = group.kind == "channels" and width * group.channels_per_unit > multiple
            if wide and (missing := -width % step):
                restore_best(units[exists[parents[units]]], missing)
        uneven = True
        while uneven:
            uneven = False
            for axes in self.balanced:
                lengths = [exists[units].sum() for units in axes]
                for units, length in zip(axes, lengths, strict=True):
                    if length and (short := max(lengths) - length):
                        distinct, repeats = np.unique(units, return_counts=True)
                        uneven |= restore_best(distinct, max(1, short // repeats.max()))
            for proportion in self.proportions:
                level = proportion.level(exists)
                for group in proportion.groups:
                    units = group.units.numpy()
                    if short := proportion.count(group, level) - exists[units].sum():
                        uneven |= restore_best(units, short)
        # A channel that came back brings its locked features.
        exists |= self.locked & allowed & exists[parents]
        return torch.from_numpy(exists[:-1]).to(keep.device)

    def _still_read(self, exists: Mask) -> Mask:
        coupling = self._coupling
        read = np.zeros_like(exists)
        read[[FIXED, *coupling.branches]] = True
        for layer in coupling.layers:
            if exists[coupling.enclosing_branch(layer.node)]:
                columns = coupling.columns(layer)
                columns = columns[exists[columns]]
                read[columns] = read[coupling.parents[columns]] = True
        return read

    def _distinct_axes(self) -> list[tuple[Ids, int, str]]:
        """The units, branch and operator of each axis that could lose all of its positions."""
        coupling = self._coupling
        found: dict[tuple[bytes, int], tuple[Ids, int, str]] = {}
        for node in coupling.graph.nodes:
            axes = pytree.tree_leaves(coupling.flow.axes[node])
            axes += [coupling.flow.columns(x) for x in coupling.selectors if x.node is node]
            for ids in axes:
                if ids is None or node.op == "get_attr":
                    continue
                units, branch = np.unique(coupling.units(ids)), coupling.enclosing_branch(node)
                if len(units) and units[0] != FIXED:
                    found.setdefault((units.tobytes(), branch), (units, branch, describe(node)))
        return list(found.values())

    def _find_groups(self) -> list[Group]:
        coupling = self._coupling
        sides = [(x.name, coupling.outputs(x)) for x in coupling.layers]
        sides += [(f"{x.name} inputs", coupling.columns(x)) for x in coupling.layers]
        # Refine one partition by every side of every layer.
        part = np.zeros(len(self) + 1, dtype=np.int64)
        origins = np.zeros(len(self) + 1, dtype=np.int64)
        widths = np.full(len(self) + 1, np.iinfo(np.int64).max)
        for origin, (_, side) in reversed(list(enumerate(sides))):
            units, repeats = np.unique(side, return_counts=True)
            part[units] = part.max() + 1 + np.unique(part[units], return_inverse=True)[1]
            origins[units], widths[units] = origin, np.minimum(widths[units], repeats)
        features = {int(coupling.columns(layer)[0]) for layer in coupling.selectors}
        part = part[: len(self) - len(coupling.branches)]
        groups = []
        for first in sorted(np.unique(part, return_index=True)[1], key=lambda u: (origins[u], u)):
            kind: Any = "features" if first in features else "channels"
            members = torch.from_numpy(np.flatnonzero(part == part[first]))
            groups.append(Group(sides[origins[first]][0], kind, members, int(widths[first])))
        for unit, branch in coupling.branches.items():
            inside = [
                layer.name.split(".") for layer in coupling.layers if layer.node in branch.body
            ]
            shared = takewhile(lambda steps: len(set(steps)) == 1, zip(*inside, strict=False))
            name = ".".join(steps[0] for steps in shared) or ".".join(inside[-1])
            groups.append(Group(f"{name} branch", "branch", torch.tensor([unit]), 1))
        return groups


def _distinct_sets(sets: Sequence[Sequence[Ids]]) -> list[list[Ids]]:
    """Without repeats, and without the sets that hold whatever is cut."""
    found = {}
    for axes in sets:
        distinct = {np.sort(units).tobytes(): units for units in axes}
        if len(distinct) > 1:
            found[frozenset(distinct)] = list(distinct.values())
    return list(found.values())
