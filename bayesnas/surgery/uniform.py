"""Allow only the cuts that keep repeated blocks alike and a Hugging Face config true."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from torch import nn

from bayesnas.modules import copy_model
from bayesnas.operators.channels.positions import Ids
from bayesnas.surgery.check import Checker
from bayesnas.surgery.config_widths import ConfigTrials, ConfigWidth
from bayesnas.surgery.coupling import FIXED, Coupling
from bayesnas.surgery.hf_config import configured_modules, lies_in
from bayesnas.surgery.planning import Planner
from bayesnas.surgery.units import Mask, Units


def restrict_to_uniform(
    model: nn.Module, coupling: Coupling, units: Units, planner: Planner, checker: Checker
) -> None:
    """Narrow what `units` finds legal, and have `planner` write each cut into the configs."""
    for group in units.groups:
        if group.kind != "channels":
            units.lock(group.units.numpy(), "uniform removes no branch and no input feature")

    def cut(after: Mask) -> nn.Module:
        copy = copy_model(model, share_weights=True)
        return planner.narrowing(copy, np.ones_like(after), after).apply(copy)

    configs = {}
    for path in configured_modules(model):
        trials = ConfigTrials(model, path, coupling, units, checker, cut)
        configs[path] = trials, (widths := list(trials.widths()))
        units.proportions += [width.proportion for width in widths]
        for group in set(trials.groups) - {g for x in widths for g in x.proportion.groups}:
            units.lock(group.units.numpy(), "the config cannot express another width")
    planner.config_entries = partial(_config_entries, configs)

    for blocks in _repeated_blocks(model):
        if not any(lies_in(blocks[0], path) for path in configs):
            alike = list(_corresponding_axes(coupling, blocks))
            units.balance(alike)
            for axes in alike:
                if any(((x == FIXED) | units.locked[x]).all() for x in axes):
                    units.lock(np.concatenate(axes), "a block like it must keep this width")


def _config_entries(
    configs: Mapping[str, tuple[ConfigTrials, Sequence[ConfigWidth]]], exists: Mask
) -> dict[str, int]:
    found: dict[str, int] = {}
    for path, (trials, widths) in configs.items():
        entries = {name: x for width in widths for name, x in width.entries(exists).items()}
        # Each width was tried alone. The network is sound either way, so the run goes on.
        if not trials.describe(entries, exists):
            warnings.warn(
                f"A config with {entries} does not describe this cut. If it is the last, store the "
                "result with bayesnas.save and not save_pretrained, or change the budget a little.",
                stacklevel=2,
            )
        found |= {f"{path}.config.{name}".removeprefix("."): x for name, x in entries.items()}
    return found


def _repeated_blocks(model: nn.Module) -> Iterator[list[str]]:
    """The paths of a container's members that hold layers, and agree in class and shapes."""
    for path, container in model.named_modules():
        if isinstance(container, nn.Sequential | nn.ModuleList):
            kinds = defaultdict(list)
            for name, block in container.named_children():
                if next(block.children(), None) is not None:
                    shapes = ((key, x.shape) for key, x in block.named_parameters())
                    kinds[type(block), *shapes].append(f"{path}.{name}".removeprefix("."))
            yield from (blocks for blocks in kinds.values() if len(blocks) > 1)


def _corresponding_axes(coupling: Coupling, blocks: Sequence[str]) -> Iterator[list[Ids]]:
    """The units of each axis of each tensor, in all of `blocks`."""
    for first in coupling.state:
        if lies_in(first, blocks[0]):
            names = (block + first.removeprefix(blocks[0]) for block in blocks)
            tensors = [coupling.state[name] for name in names if name in coupling.state]
            yield from (list(map(coupling.units, axes)) for axes in zip(*tensors, strict=False))
