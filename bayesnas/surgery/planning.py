"""Write the plan that leads from one set of units to a smaller one."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import nn

from bayesnas.modules import named_tensors
from bayesnas.operators.channels.flow import Layer
from bayesnas.operators.channels.moving import is_selection
from bayesnas.operators.channels.positions import Ids
from bayesnas.surgery.coupling import FIXED, Coupling
from bayesnas.surgery.plan import Plan
from bayesnas.surgery.sizes import Sizes
from bayesnas.surgery.stand_ins import Select
from bayesnas.surgery.units import Mask


def module_of(layer: Layer) -> str:
    return str(layer.weight.target).rpartition(".")[0]


class Planner:
    def __init__(self, coupling: Coupling, sizes: Sizes) -> None:
        self._coupling, self._sizes = coupling, sizes
        self.config_entries: Callable[[Mask], dict[str, int]] = lambda exists: {}
        self._axes = {
            name: [coupling.units(ids) for ids in axes] for name, axes in coupling.state.items()
        }
        # The tensors that repairs add.
        for layer in coupling.layers:
            self._axes.setdefault(f"{module_of(layer)}.bias".lstrip("."), [coupling.outputs(layer)])
        for branch in coupling.branches.values():
            if branch.calls:
                axes = coupling.flow.axes[branch.result]
                self._axes[f"{branch.path}.value"] = [
                    coupling.units(ids) if axis == branch.channel_axis else np.array([FIXED])
                    for axis, ids in enumerate(axes)
                ]

    def leaving_branches(self, before: Mask, after: Mask) -> list[int]:
        """The outermost ones."""
        parents = self._coupling.parents
        return [
            u for u in self._coupling.branches if before[u] and not after[u] and after[parents[u]]
        ]

    def removal(self, before: Mask, after: Mask) -> Plan:
        """Put constants, with all of the present channels, in place of the branches that go."""
        plan = Plan()
        for unit in self.leaving_branches(before, after):
            branch = self._coupling.branches[unit]
            channels = max(int(before[units].sum()) for units in self._axes[f"{branch.path}.value"])
            plan.constants |= branch.constants(channels)
        return plan

    def narrowing(self, model: nn.Module, before: Mask, after: Mask) -> Plan:
        """For `model` after the `removal`."""
        plan = Plan(sizes=dict(self._attributes(model, before, after)))
        plan.configs = self.config_entries(after)
        for name, tensor in named_tensors(model).items():
            for axis, units in enumerate(self._axes.get(name, ())):
                stays = after[units[before[units]]]
                # An inner constant may have the name that a nested branch's last one would have.
                if not stays.all() and tensor.shape[axis : axis + 1] == stays.shape:
                    plan.kept.setdefault(name, {})[axis] = np.flatnonzero(stays).tolist()
                    plan.shapes[name] = list(tensor.shape)
        for layer in self._coupling.selectors:
            if after[self._coupling.removing_branch(module_of(layer))]:
                index, reaching = self._features(layer, after)
                select = getattr(model.get_submodule(module_of(layer)), "select", None)
                now = select.index.tolist() if isinstance(select, Select) else list(range(reaching))
                if index != now:
                    plan.features[module_of(layer)] = index
        return plan

    def _features(self, layer: Layer, exists: Mask) -> tuple[list[int], int]:
        """Where the layer's features lie among those that reach it, and how many reach it."""
        coupling, source = self._coupling, layer.source
        picked: Ids = np.arange(len(coupling.columns(layer)))
        if is_selection(source):
            source, index = source.all_input_nodes
            picked = coupling.flow.tensors[index].cpu().numpy()
        reaching = exists[coupling.units(coupling.flow.axes[source][-1])]
        places = (reaching.cumsum() - 1)[picked[exists[coupling.columns(layer)]]]
        return places.tolist(), int(reaching.sum())

    def _attributes(self, model: nn.Module, before: Mask, after: Mask) -> Iterator[tuple[str, Any]]:
        changed: dict[str, Any] = {}
        for (path, name, item), (dense, units) in self._sizes.following.items():
            now, count = int(before[units].sum()), int(after[units].sum())
            if count != now and after[self._coupling.removing_branch(path)]:
                key, value = f"{path}.{name}".lstrip("."), dense * count // len(units)
                if item is None:
                    changed[key] = value
                else:
                    whole = getattr(model.get_submodule(path), name)
                    changed.setdefault(key, list(whole))[item] = value
        yield from changed.items()
