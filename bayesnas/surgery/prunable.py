"""A copy of the user's module that can be gated, folded and cut, again and again."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from bayesnas.errors import UserError
from bayesnas.graph.compare import TOLERANCE, mismatch
from bayesnas.graph.latency import operator_picoseconds
from bayesnas.modules import copy_model, named_tensors
from bayesnas.operators.intercept import changing_outputs
from bayesnas.surgery.attention import make_narrow, stock_attentions
from bayesnas.surgery.check import Checker
from bayesnas.surgery.cost_model import Cost, mac_cost, parameter_cost, work_cost
from bayesnas.surgery.coupling import FIXED, Coupling
from bayesnas.surgery.fold import linear_in
from bayesnas.surgery.gates import Gating
from bayesnas.surgery.mapping import map_model
from bayesnas.surgery.means import BranchMeans, input_means
from bayesnas.surgery.normalised import normalised_layers
from bayesnas.surgery.plan import Plan
from bayesnas.surgery.planning import Planner, module_of
from bayesnas.surgery.removal import constant_branch
from bayesnas.surgery.repair import Repair
from bayesnas.surgery.sites import Sites, along
from bayesnas.surgery.sizes import Sizes
from bayesnas.surgery.tolerance import failure_of, restrict_to_tolerated
from bayesnas.surgery.uniform import restrict_to_uniform
from bayesnas.surgery.units import Mask, Units
from bayesnas.surgery.zeros import active_units
from bayesnas.task import Batch, Task


class Prunable:
    """`model` is of the given one's class. Its channels, heads, features and branches can go.

    Units keep their numbers for good, so masks, gates and costs never change length.

    >>> network = Prunable(model, example)
    >>> keep = network.legalise(scores > threshold, scores, multiple=8)
    >>> network.cut(keep)
    >>> count_macs(network.model, example) == network.macs(keep)
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor | Batch,
        task: Task | None = None,
        *,
        uniform: bool = False,
    ) -> None:
        self.task, self.example, self.adds_biases = task or Task(), Batch.of(example), not uniform
        self.plan = Plan(plain=[] if uniform else normalised_layers(model))
        """From the model as it was given to `model`."""
        self.model = self.plan.apply(copy_model(model))
        self.narrow_attentions()
        mapped = map_model(self.model, self.task, self.example)
        self.coupling = coupling = Coupling(mapped)
        sizes = Sizes(mapped, coupling)
        self._units, self._planner = Units(coupling, sizes.balanced), Planner(coupling, sizes)
        self._all_sites, self._checker = (
            Sites.of(mapped, coupling),
            Checker(self.task, self.example),
        )
        self.keep = torch.ones(coupling.count, dtype=torch.bool)
        """The units that `model` still has, on the CPU."""
        restrict_to_tolerated(self._units, coupling, mapped, self._trial)
        if uniform:
            restrict_to_uniform(self.model, coupling, self._units, self._planner, self._checker)
        # The recordings hold the dense weights, but only a selection's indices are read later.
        coupling.flow.tensors = {
            node: x for node, x in coupling.flow.tensors.items() if not x.is_floating_point()
        }
        self.groups, self.left_whole = self._units.groups, self._units.left_whole()
        self.locked = torch.from_numpy(self._units.locked[:-1])
        self.macs, self.params = mac_cost(coupling), parameter_cost(coupling, self.model)

    def narrow_attentions(self) -> None:
        """The stock class hides its layers from gates, and cannot lose heads."""
        for path in stock_attentions(self.model):
            make_narrow(self.model, path)

    def gating(self) -> Gating:
        return Gating(self.model, self.coupling, self.sites)

    def legalise(self, keep: Tensor, scores: Tensor, multiple: int = 1) -> Tensor:
        """The nearest mask that `cut` accepts.

        Units that are already cut, or that nothing would read, go, and `locked` ones stay. The
        highest `scores` come back until no layer is empty, each group's width is a multiple of
        `multiple` or all it has, and the pieces of an even split are equal. Features, and groups
        narrower than `multiple`, are not rounded.
        """
        return self._units.legalise(keep, scores, multiple, self.keep)

    def keep_at_least(self, channels: int) -> None:
        """In every layer that stays, if it has so many."""
        for group in self.groups:
            if group.kind == "channels":
                wanted = min(-(-channels // group.channels_per_unit), len(group.units))
                self._units.least[group] = max(wanted, self._units.least.get(group, 1))

    def leave_whole(self, layers: Sequence[str], reason: str) -> None:
        """Keep all the outputs of these layers, and the branches that they lie in."""
        coupling = self.coupling
        for layer in coupling.layers:
            if layer.name in layers:
                around = coupling.lineages()[:, coupling.enclosing_branch(layer.node)]
                self._units.lock(np.append(coupling.outputs(layer), around), reason)
        self.left_whole = self._units.left_whole()

    def widths(self) -> dict[str, int]:
        """The outputs that each layer has now; 0 in a removed branch. A recurrent layer has an
        entry for each layer and direction in it, with its hidden units.
        """
        coupling, exists = self.coupling, self._exists
        return {
            layer.name: int(exists[coupling.outputs(layer)].sum())
            * int(exists[coupling.enclosing_branch(layer.node)])
            for layer in coupling.layers
        }

    def share(self, keep: Tensor) -> float:
        """Of the dense network's MACs."""
        return float(self.macs(keep) / self.macs(torch.ones_like(keep)))

    def layer_weights(self) -> dict[str, Tensor]:
        """The weight of each convolution and linear layer that is left, by parameter name."""
        parameters = dict(self.model.named_parameters())
        names = (str(layer.weight.target) for layer in self.coupling.layers)
        return {name: parameters[name] for name in names if name in parameters}

    def time_cost(self, batch: Batch) -> Cost:
        """Picoseconds for `batch`, were each operator's time in proportion to its widths.

        Ask before the first cut.
        """
        times = operator_picoseconds(self.model, self.coupling.graph, batch)
        return work_cost(self.coupling, times)

    def active(self) -> Tensor:
        """The units that zeros in the weights have left neither unread nor constant."""
        tensors = named_tensors(self.model)
        return torch.from_numpy(active_units(self.coupling, self._exists, tensors)[:-1])

    def mean_repair(self, batches: Sequence[Batch]) -> Repair:
        """For a cut that leaves the other weights as they are, and carries over only the means."""
        branches = BranchMeans(self.coupling, sites := self.sites, self.task)
        with branches.watching(self.model):
            means = input_means(self.model, sites, self.task, branches.noting(batches))
        return Repair(self.coupling, sites, means, {}, branches.means.found(), self.adds_biases)

    def foldable(self) -> Tensor:
        """The units whose gates `fold` can move into weights, none of which are frozen."""
        tensors, coupling = named_tensors(self.model), self.coupling
        found = ~self._units.locked
        for name, site in self.sites.layers.items():
            if not tensors[name].requires_grad:
                found[site.units] = found[coupling.parents[site.units]] = False
        for unit in self.sites.branches:
            scaled = self._branch_tensors(unit, tensors)
            found[unit] &= bool(scaled) and all(x.requires_grad for x in scaled[:1])
        return torch.from_numpy(found[:-1])

    @torch.no_grad()
    def fold(self, gates: Tensor) -> None:
        """Make `model` compute what it did under `gates`, which are 1 where not `foldable`."""
        tensors = named_tensors(self.model)
        for name, factors in self.gating().columns(gates[None]).items():
            axis = self._all_sites.layers[name].layer.weight_in_axis
            tensors[name].mul_(along(factors, tensors[name], axis))
        for unit in self.sites.branches:
            for tensor in self._branch_tensors(unit, tensors):
                tensor.mul_(gates[unit])

    def cut(self, keep: Tensor, repair: Repair | None = None) -> Plan:
        """Replace `model` by a new one with only the units in `keep`; the old one is untouched.

        The result is always checked against the masked network. Returns this step's plan.
        """
        before, after = self._exists, self._units.existing(keep)
        if (after & ~before).any():
            raise ValueError("keep asks for units that an earlier cut removed")
        if emptied := self._units.emptied(after):
            raise UserError(f"this cut leaves {emptied} no channels; legalise the mask first")
        model = copy_model(self.model)
        added = repair.apply(model, after) if repair else Plan()
        means = repair.branches if repair else {}
        expected = self._masked_outputs(model, after, means)
        steps = self._shrink(model, after, means)
        error = mismatch(self._checker.outputs(model, model)[""], expected[""])
        if not error <= TOLERANCE:
            raise RuntimeError(
                f"the cut network differs from the masked one by {error:.2g} of its output; "
                "unless training has diverged, this is a bug in a coupling rule"
            )
        self.model, self.keep = model, torch.from_numpy(after[:-1])
        self.plan = self.plan.then(added).then(steps[0]).then(steps[1])
        return steps[1]

    def state_dict(self) -> dict[str, Tensor]:
        return {"keep": self.keep} | self.model.state_dict(prefix="model.")

    def load_state_dict(self, saved: Mapping[str, Tensor], /) -> None:
        """For one that has not been cut further than the saved one."""
        self.cut(saved["keep"])
        state = {key.removeprefix("model."): x for key, x in saved.items() if key != "keep"}
        missing = sorted(state.keys() - self.model.state_dict().keys())
        added = Plan(biases=[name.removesuffix("bias").rstrip(".") for name in missing])
        added.apply(self.model).load_state_dict(state)
        self.plan = self.plan.then(added)

    @property
    def _exists(self) -> Mask:
        return self._units.existing(self.keep)

    @property
    def sites(self) -> Sites:
        return self._all_sites.within(self.coupling, self._exists)

    def _branch_tensors(self, unit: int, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        names = linear_in(self.coupling.branches[unit].result)
        return [tensors[name] for name in names if name in tensors]

    def _shrink(self, model: nn.Module, after: Mask, means: Mapping[int, Tensor]) -> list[Plan]:
        removal = self._planner.removal(self._exists, after)
        removal.apply(model)
        for unit in means.keys() & self._planner.leaving_branches(self._exists, after):
            value = model.get_buffer(f"{self.coupling.branches[unit].path}.value")
            value.copy_(means[unit].view(value.shape))
        narrowing = self._planner.narrowing(model, self._exists, after)
        narrowing.apply(model)
        return [removal, narrowing]

    def _masked_outputs(
        self,
        model: nn.Module,
        after: Mask,
        means: Mapping[int, Tensor],
        watched: Sequence[str] = (),
    ) -> dict[str, list[Tensor]]:
        constant = partial(constant_branch, self.coupling, means)
        leaving = self._planner.leaving_branches(self._exists, after)
        constants = {self.coupling.branches[u].path: partial(constant, u) for u in leaving}
        gates = torch.from_numpy(after[None, :-1]).to(next(model.parameters()))
        gates[:, list(self.coupling.branches)] = 1
        with changing_outputs(model, constants):
            masked = partial(Gating(model, self.coupling, self.sites), gates)
            return self._checker.outputs(model, masked, watched)

    def _trial(self, after: Mask) -> str | None:
        """A branch that starts at zero would hide a fault from the outputs, so the layers whose
        width stays are compared too.
        """
        coupling, model = self.coupling, copy_model(self.model, share_weights=True)
        watched = [
            module_of(layer)
            for layer in coupling.layers
            if (coupling.outputs(layer) == FIXED).all()
            and layer.node.meta["module"] == module_of(layer) != ""
            and after[coupling.enclosing_branch(layer.node)]
        ]
        try:
            self._shrink(model, after, {})
            actual = self._checker.outputs(model, model, watched)
            self._checker.run_other_modes(model)
        except Exception as error:  # the user's own code ran
            return failure_of(error, model)
        expected = self._masked_outputs(self.model, after, {}, watched)
        for path, wanted in expected.items():
            if wanted and not mismatch(actual.get(path, []), wanted) <= TOLERANCE:
                return f"the model computes with this width: a cut changes {path or 'its outputs'}"
        return None
