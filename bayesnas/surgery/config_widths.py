"""Find out by trial which widths a Hugging Face config can express, and in which entries.

A change to one entry shows which tensors it sizes. Entries that size the same units are then scaled
along with a real cut. They express it if the model that they describe has the shapes of the cut one
and, given its weights, its outputs. Shapes alone would not tell fewer heads from narrower ones.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import gcd, inf
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from bayesnas.errors import UserError
from bayesnas.graph.compare import TOLERANCE, mismatch
from bayesnas.surgery.check import Checker
from bayesnas.surgery.coupling import FIXED, Coupling
from bayesnas.surgery.hf_config import HEAD_SIZE, entries_of, rebuilt
from bayesnas.surgery.units import Group, Mask, Proportion, Units

MOST_ENTRIES = 3  # for one width, such as the numbers of query heads and of key heads
MOST_LEVELS_TRIED = 32
PROBE = 1000  # for an entry that is None

Shapes = dict[str, list[int]]


class SizingEntry(NamedTuple):
    name: str
    value: int
    groups: frozenset[Group]


@dataclass(frozen=True)
class ConfigWidth:
    """The `scaled` entries follow the share of the units that stays; the `pinned` ones must not."""

    proportion: Proportion
    scaled: Mapping[str, int]
    pinned: Mapping[str, int]

    def entries(self, exists: Mask) -> dict[str, int]:
        level, whole = self.proportion.level(exists), self.proportion.whole
        scaled = {name: value * level // whole for name, value in self.scaled.items()}
        return {**self.pinned, **scaled} if level < whole else {}


class ConfigTrials:
    """For the Hugging Face model at `path` in `model`. `cut` makes a smaller copy of `model`."""

    def __init__(
        self,
        model: nn.Module,
        path: str,
        coupling: Coupling,
        units: Units,
        checker: Checker,
        cut: Callable[[Mask], nn.Module],
    ) -> None:
        self._path, self._units, self._checker, self._cut = path, units, checker, cut
        self._dense = dense = model.get_submodule(path)
        self._shapes, prefix = _shapes_of(dense), f"{path}.".removeprefix(".")
        self._axes = {
            name: [coupling.units(ids) for ids in coupling.state[prefix + name]]
            for name in self._shapes
            if prefix + name in coupling.state
        }
        self._check_described()
        self.groups = self._groups_on([x for axes in self._axes.values() for x in axes])
        """Those that lie in its tensors."""

    def widths(self) -> Iterator[ConfigWidth]:
        entries = entries_of(self._dense.config)
        probed = (self._probe(name, x) for name, x in entries.items() if not _is_head_size(name))
        for family in _overlapping(list(filter(None, probed))):
            errors = [(self._error(x, exists), x) for x, exists in self._fitting(family, entries)]
            error, width = min(errors, key=lambda pair: pair[0], default=(inf, None))
            if width and error <= TOLERANCE and (levels := self._levels(width)):
                yield replace(width, proportion=replace(width.proportion, levels=levels))

    def describe(self, entries: Mapping[str, int], exists: Mask) -> bool:
        """Whether these changes to the config give the shapes that this cut does."""
        cut = {name: [int(exists[x].sum()) for x in axes] for name, axes in self._axes.items()}
        built = rebuilt(self._dense, entries)
        return built is not None and _shapes_of(built) == self._shapes | cut

    def _check_described(self) -> None:
        built, cause = rebuilt(self._dense, {}), "its class cannot be built from that alone"
        if built is not None:
            if (shapes := _shapes_of(built)) == self._shapes:
                return
            name = next(x for x in self._shapes | shapes if shapes.get(x) != self._shapes.get(x))
            has, given = (x.get(name, "absent") for x in (self._shapes, shapes))
            cause = f"{name} is {has}, but {given} by the config"
        raise UserError(
            f"uniform needs a config that describes the {type(self._dense).__name__}, and {cause}. "
            "Start from the model as from_pretrained gives it, or drop uniform."
        )

    def _groups_on(self, axes: Sequence[np.ndarray]) -> list[Group]:
        present = np.zeros(len(self._units) + 1, dtype=bool)
        for units in axes:
            present[units] = True
        return [g for g in self._units.groups if g.kind == "channels" and present[g.units].any()]

    def _probe(self, name: str, value: int | None) -> SizingEntry | None:
        """What the entry sizes, if all of that can be cut."""
        probes = [PROBE] if value is None else [2 * value, value // 2] if value > 1 else []
        for probe in probes:
            if (built := rebuilt(self._dense, {name: probe})) is not None:
                break
        else:
            return None
        shapes = _shapes_of(built)
        if {n: len(x) for n, x in shapes.items()} != {n: len(x) for n, x in self._shapes.items()}:
            return None
        axes = []
        for tensor, dense in self._shapes.items():
            for axis in np.flatnonzero(np.not_equal(dense, shapes[tensor])):
                axes.append(self._axes[tensor][axis] if tensor in self._axes else np.array([FIXED]))
                value = value or probe * dense[axis] // max(shapes[tensor][axis], 1)
        groups = self._groups_on(axes)
        locked = any(self._units.locked[group.units].all() for group in groups)
        if not value or not groups or locked or any((units == FIXED).all() for units in axes):
            return None
        return SizingEntry(name, value, frozenset(groups))

    def _fitting(
        self, family: Sequence[SizingEntry], entries: Mapping[str, int | None]
    ) -> Iterator[tuple[ConfigWidth, Mask]]:
        """The sets of these entries that give the shapes of a cut, each with that cut."""
        groups = [g for g in self.groups if any(g in entry.groups for entry in family)]
        sets = (x for count in range(MOST_ENTRIES) for x in combinations(family, count + 1))
        for chosen in sets:
            scaled = {entry.name: entry.value for entry in chosen}
            whole = gcd(*scaled.values(), *(len(group.units) for group in groups))
            proportion = Proportion(groups, whole, range(1, whole + 1))
            pins = {}, *self._head_sizes(chosen[0].name, entries)
            options = (
                (ConfigWidth(proportion, scaled, pinned), self._cut_to(proportion, level))
                for level in dict.fromkeys([whole // 2, 1] if whole > 1 else [])
                for pinned in pins
            )
            if found := next((x for x in options if self._expresses(*x)), None):
                yield found

    def _head_sizes(self, beside: str, entries: Mapping[str, int | None]) -> list[dict[str, int]]:
        """The entries that might keep the heads' size, if the config has yet to state it."""
        name = f"{beside.rpartition('.')[0]}.{HEAD_SIZE}".removeprefix(".")
        held = (getattr(module, HEAD_SIZE, None) for module in self._dense.modules())
        sizes = {size for size in held if type(size) is int and entries.get(name, 0) is None}
        return [{name: size} for size in sorted(sizes)]

    def _levels(self, width: ConfigWidth) -> list[int]:
        """A family may refuse some, such as numbers of heads that do not divide the hidden size."""
        proportion, whole = width.proportion, width.proportion.whole

        def expressed(level: int) -> bool:
            return self._expresses(width, self._cut_to(proportion, level))

        if whole <= MOST_LEVELS_TRIED:
            return [*filter(expressed, range(1, whole)), whole]
        for step in (2**power for power in range(whole.bit_length() - 2)):
            levels = range(step, whole, step)
            if expressed(levels[-1]) and expressed(levels[-2]):
                return [*levels, whole]
        return []

    def _cut_to(self, proportion: Proportion, level: int) -> Mask:
        return self._units.trial_cut(proportion.groups, lambda x: proportion.count(x, level))

    def _expresses(self, width: ConfigWidth, exists: Mask) -> bool:
        return bool(entries := width.entries(exists)) and self.describe(entries, exists)

    def _error(self, width: ConfigWidth, exists: Mask) -> float:
        model, built = self._cut(exists), rebuilt(self._dense, width.entries(exists))
        assert built is not None
        expected = self._checker.outputs(model, model)[""]
        try:
            _give_tensors(model.get_submodule(self._path), built)
            if self._path:
                model.set_submodule(self._path, built)
            else:
                model = built
            error = mismatch(self._checker.outputs(model, model)[""], expected)
        except Exception:  # the family's own code ran
            return inf
        return error if error <= TOLERANCE else inf


def _is_head_size(name: str) -> bool:
    return name.rpartition(".")[2] == HEAD_SIZE


def _shapes_of(model: nn.Module) -> Shapes:
    """Of what is saved. A tied tensor has its first name."""
    saved, tensors = model.state_dict().keys(), (*model.named_parameters(), *model.named_buffers())
    return {name: list(tensor.shape) for name, tensor in tensors if name in saved}


def _overlapping(entries: Sequence[SizingEntry]) -> list[list[SizingEntry]]:
    """In sets, such that no two sets size the same units."""
    families: list[list[SizingEntry]] = []
    for entry in entries:
        joined = [x for x in families if any(entry.groups & other.groups for other in x)]
        families = [x for x in families if x not in joined]
        families.append([*(other for family in joined for other in family), entry])
    return families


def _give_tensors(source: nn.Module, built: nn.Module) -> None:
    for path, module in built.named_modules():
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(value, Tensor):
                setattr(module, name, getattr(source.get_submodule(path), name))
