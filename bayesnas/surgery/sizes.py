"""Find the attributes that hold a width, such as `num_heads`, so that they can follow a cut."""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from bayesnas.graph.attributes import Attribute, Traced
from bayesnas.operators.channels.positions import Ids
from bayesnas.surgery.coupling import FIXED, Coupling
from bayesnas.surgery.mapping import ModelMap
from bayesnas.surgery.plan import STOCK_LAYERS

_NAMES_A_WIDTH = re.compile("features|chan|chs|dim|width|planes|hidden|intermediate|head|^n[xf]$")


class Sizes:
    """`following` has each attribute's value, and the units of the axis that it is a multiple of.

    `balanced` has the axes that one attribute sizes, which must therefore stay equally long.
    """

    def __init__(self, mapped: ModelMap, coupling: Coupling) -> None:
        exact: dict[Attribute, list[Ids]] = defaultdict(list)
        multiples: list[tuple[Traced, Ids]] = []
        for number, ids in _uses(coupling):
            if number.exact:
                exact[number.sources[0]].append(coupling.units(ids))
            else:
                multiples.append((number, coupling.units(ids)))
        cuttable = {a: found for a, axes in exact.items() if (found := list(filter(_free, axes)))}
        self.balanced = [axes for axes in cuttable.values() if len(axes) > 1]
        axes = {attribute: found[0] for attribute, found in cuttable.items()}
        for number, units in multiples:
            unknown = [source for source in number.sources if source not in exact]
            if _free(units) and unknown and not axes.keys() & number.sources:
                axes[unknown[0]] = units
        given = [n for node in coupling.flow.axes for n in node.meta.get("integers", ())]
        used = {source for number in given for source in getattr(number, "sources", ())}
        for attribute, number in mapped.attributes.items():
            idle = attribute not in used and not number.computed_with and attribute.item is None
            if idle and (named := _described(mapped, coupling, attribute, int(number))) is not None:
                axes[attribute] = named
        axes |= _of_bare_norms(mapped, coupling)
        self.following = {a: (int(mapped.attributes[a]), units) for a, units in axes.items()}


def _free(units: Ids) -> bool:
    return bool((units != FIXED).any())


def _uses(coupling: Coupling) -> Iterator[tuple[Traced, Ids]]:
    """Pair the numbers that each call was given with the axes of those lengths, in order."""
    for node, axes in coupling.flow.sized:
        for length in {len(ids) for ids in axes}:
            wanted = [ids for ids in axes if len(ids) == length]
            given = [number for number in node.meta["integers"] if number == length]
            if len(given) != len(wanted):  # an axis's number, say, happens to be the same
                given = [number for number in given if isinstance(number, Traced)]
            for number, ids in zip(reversed(given), reversed(wanted), strict=False):
                if isinstance(number, Traced):
                    yield number, ids


def _of_bare_norms(mapped: ModelMap, coupling: Coupling) -> dict[Attribute, Ids]:
    """A norm without tensors has only its input to tell its width."""
    found = {}
    for call in mapped.inference.calls:
        module = mapped.model.get_submodule(call.path)
        if isinstance(module, STOCK_LAYERS) and not module.state_dict():
            name = "num_channels" if hasattr(module, "num_channels") else "num_features"
            if axes := coupling.flow.axes.get(call.source):  # type: ignore[arg-type]
                found[Attribute(call.path, name)] = coupling.units(axes[1])
    return found


def _described(
    mapped: ModelMap, coupling: Coupling, attribute: Attribute, value: int
) -> Ids | None:
    """For an attribute that `forward` does not use, such as timm's `num_features`: the module's
    last axis of that length, or its first if the name speaks of inputs.
    """
    if not _NAMES_A_WIDTH.search(attribute.name):
        return None
    if isinstance(mapped.model.get_submodule(attribute.module), STOCK_LAYERS):
        return None
    prefix, found = f"{attribute.module}.".removeprefix("."), []
    for layer in coupling.layers:
        if f"{layer.name}.".startswith(prefix):
            read = coupling.units(coupling.flow.axes[layer.source][layer.data_axis])
            found += [read, coupling.outputs(layer)]
    if attribute.name.endswith("heads"):
        found = [np.unique(units) for units in found if _free(units) and np.ptp(units) < len(units)]
    found = [units for units in found if len(units) == value]
    first = attribute.name.startswith(("in_", "input", "inp", "nx"))
    return units if found and _free(units := found[0 if first else -1]) else None
