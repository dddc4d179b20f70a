"""The removable units of a network, and which sets of them can be kept."""

from dataclasses import dataclass
from itertools import takewhile
from math import gcd
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import _pytree as pytree

from bayesnas.graph.coupling import FIXED, Coupling
from bayesnas.graph.nodes import describe
from bayesnas.graph.ties import Ids

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Group:
    """Units that lie in the same tensors, such as one layer's filters or one residual stream."""

    name: str
    kind: Literal["channels", "features", "branch"]
    units: Tensor
    channels_per_unit: int
    """More than 1 for attention heads and for the groups of a convolution."""


class Units:
    def __init__(self, coupling: Coupling) -> None:
        self._coupling = coupling
        self._lineages = coupling.lineages()
        self._axes = self._distinct_axes()
        self.groups = self._find_groups()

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
        allowed = self.existing(available)
        exists = self.existing(keep) & allowed
        rank = np.append(scores.detach().cpu().double().nan_to_num().numpy(), 0)
        parents = self._coupling.parents

        def restore_best(candidates: Ids, count: int) -> None:
            candidates = candidates[allowed[candidates] & ~exists[candidates]]
            best = candidates[np.argsort(-rank[candidates], kind="stable")[:count]]
            exists[best] = exists[parents[best]] = True

        exists &= self._still_read(exists)
        # From the output back, so that a restored feature brings the channel that it needs.
        for units, branch, _ in reversed(self._axes):
            if exists[branch] and not exists[units].any():
                fed = units[exists[parents[units]] & allowed[units]]
                restore_best(fed if len(fed) else units, 1)
        for group in self.groups:
            units = group.units.numpy()
            step = multiple // gcd(multiple, group.channels_per_unit)
            width = exists[units].sum()
            wide = group.kind == "channels" and width * group.channels_per_unit > multiple
            if wide and (missing := -width % step):
                restore_best(units[exists[parents[units]]], missing)
        return torch.from_numpy(exists[:-1]).to(keep.device)

    def _still_read(self, exists: Mask) -> Mask:
        coupling = self._coupling
        read = np.zeros_like(exists)
        read[[FIXED, *coupling.branches]] = True
        for layer in coupling.flow.layers:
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
        coupling, flow = self._coupling, self._coupling.flow
        sides = [(x.name, coupling.units(flow.outputs(x))) for x in flow.layers]
        sides += [(f"{x.name} inputs", coupling.columns(x)) for x in flow.layers]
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
            inside = [layer.name.split(".") for layer in flow.layers if layer.node in branch.body]
            shared = takewhile(lambda steps: len(set(steps)) == 1, zip(*inside, strict=False))
            name = ".".join(steps[0] for steps in shared) or ".".join(inside[-1])
            groups.append(Group(f"{name} branch", "branch", torch.tensor([unit]), 1))
        return groups
