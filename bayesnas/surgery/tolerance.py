"""Find out which cuts a model's class tolerates, by making them.

The map says that a cut is sound. But `forward` may have a width written into it, as in
`x.view(-1, 400)`, or compute with one. Such units stay, and the user is told why.
"""

import re
import traceback
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import nn
from torch.nn.modules.conv import _ConvNd

from bayesnas.errors import first_line
from bayesnas.graph.nodes import is_state
from bayesnas.surgery.coupling import FIXED, Coupling
from bayesnas.surgery.mapping import ModelMap
from bayesnas.surgery.units import Group, Mask, Units

Trial = Callable[[Mask], str | None]
"""From the units that exist after a cut to what went wrong, if anything."""

Cluster = list[Group]  # groups that can only be cut together


def restrict_to_tolerated(units: Units, coupling: Coupling, mapped: ModelMap, trial: Trial) -> None:
    """Lock the groups that cannot be cut, and note those that cannot go down to one unit."""
    for unit, branch in coupling.branches.items():
        if not branch.calls:
            units.lock(np.array([unit]), "the branch is not made of whole modules")
    for owned, reason in _beside_idle_layers(mapped, coupling):
        units.lock(owned, reason)

    def sift(clusters: list[Cluster], stays: Callable[[Group], int]) -> list[tuple[Cluster, str]]:
        return _failing(clusters, lambda some: trial(units.trial_cut(some, stays)))

    widths = [c for c in _clusters(units) if c[0].kind != "branch"]
    for cluster, reason in sift(widths, _most):
        widths.remove(cluster)
        for group in cluster:
            units.lock(group.units.numpy(), reason)
    # `squeeze()` drops an axis that is cut down to one channel.
    narrowest = [cluster for cluster in widths if cluster[0].kind == "channels"]
    for fewest, raised in (_one, _two), (_two, _most):
        narrowest = [cluster for cluster, _ in sift(narrowest, fewest)]
        units.least |= {group: raised(group) for cluster in narrowest for group in cluster}

    # A removed branch hides those inside it, so each depth has its own trials.
    depths = (coupling.lineages() != FIXED).sum(0)
    branches = [cluster for cluster in _clusters(units) if cluster[0].kind == "branch"]
    for depth in {depths[cluster[0].units[0]] for cluster in branches}:
        level = [cluster for cluster in branches if depths[cluster[0].units[0]] == depth]
        for (group,), reason in sift(level, lambda _: 0):
            units.lock(group.units.numpy(), reason)


def _most(group: Group) -> int:
    """Groups of one width lose different numbers, so that no two stay equal by chance."""
    count = len(group.units)
    return count - 1 - int(group.units[0]) % 7919 % max(1, min(count // 3, 13))


def _one(group: Group) -> int:
    return 1


def _two(group: Group) -> int:
    return 2


def _failing(
    clusters: list[Cluster], trial: Callable[[Sequence[Group]], str | None]
) -> list[tuple[Cluster, str]]:
    """By halving, as most models pass as a whole. Each trial includes all that have passed."""
    passed: list[Group] = []
    failed = []
    waiting = [clusters] if clusters else []
    while waiting:
        some = waiting.pop()
        groups = [group for cluster in some for group in cluster]
        if (reason := trial(passed + groups)) is None:
            passed += groups
        elif len(some) == 1:
            failed.append((some[0], reason))
        else:
            waiting += [some[len(some) // 2 :], some[: len(some) // 2]]
    return failed


def _clusters(units: Units) -> list[Cluster]:
    """Those that are not locked. Like parts of repeated blocks lie together, to pass together."""
    groups = [group for group in units.groups if not units.locked[group.units].all()]
    owner = np.full(len(units) + 1, -1)
    for index, group in enumerate(groups):
        owner[group.units] = index
    links = [np.empty((2, 0), int)]
    for axes in units.balanced:
        members = np.setdiff1d(owner[np.concatenate(axes)], [-1])
        links.append(np.stack([members[1:], members[:-1]]))
    pairs = np.concatenate(links, axis=1)
    matrix = coo_array((np.ones(pairs.shape[1]), pairs), shape=(len(groups) + 1,) * 2)
    clusters: dict[int, Cluster] = {}
    for group, label in zip(groups, connected_components(matrix, directed=False)[1], strict=False):
        clusters.setdefault(label, []).append(group)
    return sorted(clusters.values(), key=lambda c: re.sub(r"\.\d+", "", c[0].name))


def _beside_idle_layers(mapped: ModelMap, coupling: Coupling) -> Iterator[tuple[np.ndarray, str]]:
    """A layer that a Python branch passed over would still expect its inputs at their old width."""
    recordings = mapped.inference, mapped.training
    used = {n.target for r in recordings for n in r.graph.nodes if is_state(n) and n.users}
    unused = coupling.state.keys() - used
    ran = {call.path for recording in recordings for call in recording.calls}
    for path, module in mapped.model.named_modules():
        if (
            isinstance(module, nn.Linear | _ConvNd)
            and path not in ran
            and f"{path}.weight" in unused
        ):
            yield from _fitting(coupling, path, module, ran)


def _fitting(
    coupling: Coupling, path: str, idle: nn.Linear | _ConvNd, ran: set[str]
) -> Iterator[tuple[np.ndarray, str]]:
    linear, scope = isinstance(idle, nn.Linear), path
    sides = [getattr(idle, f"{x}_features" if linear else f"{x}_channels") for x in ("in", "out")]
    while scope and scope not in ran:
        scope = scope.rpartition(".")[0]
    reason = f"{path} did not run on the first batch, and may need this width on another"
    for layer in coupling.layers:
        if layer.name.startswith(scope):
            read = coupling.units(coupling.flow.axes[layer.source][layer.data_axis])
            for units in read, coupling.outputs(layer):
                if len(units) in sides:
                    yield units, reason


def failure_of(error: Exception, model: nn.Module) -> str:
    """Name the innermost of the user's own modules that was running."""
    paths, place = {id(module): path for path, module in model.named_modules()}, ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get("self")
        if id(module) in paths and not frame.f_globals["__name__"].startswith("torch.nn."):
            place = f"{type(module).__name__}.{frame.f_code.co_name}, line {line},"
    return f"{place or type(model).__name__} fails at another width: {first_line(error)}"
