"""Bring a compression's checkpoint of format 1 up to date.

That format holds the tensors of a rewritten graph, which could make cuts that the model's class
does not tolerate. So they go back into the dense model, with zeros for what was cut, and are cut
again.
"""

import copy
import re
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bayesnas.engine.observer import State, within
from bayesnas.graph.nodes import is_private_state, op_name
from bayesnas.modules import copy_model, named_tensors
from bayesnas.operators.channels.computing import product_of_activations
from bayesnas.operators.table import Declined
from bayesnas.surgery.branches import ResidualBranch
from bayesnas.surgery.coupling import FIXED, Coupling, Overrides
from bayesnas.surgery.fold import linear_in
from bayesnas.surgery.mapping import map_model
from bayesnas.surgery.plan import Plan
from bayesnas.surgery.planning import module_of
from bayesnas.surgery.prunable import Prunable
from bayesnas.surgery.sites import along
from bayesnas.task import Batch

# The units of format 1 are numbered as they are without these rules.
_LATER = """addmm einsum embedding pixel_shuffle pixel_unshuffle repeat repeat_interleave t movedim
    mT numpy_T var std logsumexp linalg_vector_norm max min index_select upsample_trilinear3d"""
_RULES: Overrides = {
    **dict.fromkeys(_LATER.split(), Declined("")),
    **dict.fromkeys(["matmul", "mm", "bmm"], product_of_activations),
}


class OtherUnits(Exception):
    """The checkpoint's units cannot be matched with the model's."""


def is_format_1(state: State) -> bool:
    return "model.keep" in state


def with_teacher(state: State, network: Prunable) -> State:
    """All that does not depend on the units. The graph left out tensors that it never read."""
    teacher = within(state, "teacher")
    teacher = network.model.state_dict() | teacher if teacher else {}
    return {"step": state["step"]} | {f"teacher.{name}": x for name, x in teacher.items()}


def migrated(state: State, network: Prunable, batches: list[Batch], of_units: bool) -> State:
    """`network` is still dense, and stays so. `of_units` says whether the prior is on its gates."""
    old = Coupling(map_model(network.model, network.task, network.example), _RULES)
    if old.count != len(state["model.keep"]):
        raise OtherUnits
    migration, new = _Migration(old, network, batches), with_teacher(state, network)
    start = within(new, "teacher")
    cut = migration.recut(state["model.keep"], within(state, "model.gated.network"), start)
    new |= {f"network.{key}": value for key, value in cut.state_dict().items()}
    exists = migration.existing(state["model.keep"])
    for name, momentum in within(state, "momentum.gated.network").items():
        dense = torch.zeros_like(network.model.get_parameter(name), device="cpu")
        new[f"momentum.network.{name}"] = cut.plan.part(
            name, migration.embedded(name, momentum, dense, exists)
        )
    for key in state:
        if match := re.fullmatch(r"sizes\.(\d+)\.keep", key):
            own = migration.recut(state[key], within(state, f"sizes.{match[1]}.model"), start)
            new |= {f"sizes.{match[1]}.{name}": x for name, x in own.state_dict().items()}

    new["gate.weight"] = migration.renumbered(state["model.gated.gates.weight"], 1.0)
    new |= {key: state[key] for key in state if key.startswith(("cycle.prior.", "cycle.done"))}
    if of_units:
        for key in "cycle.prior.switch", "cycle.prior.omega":
            new[key] = migration.renumbered(state[key], 1.0)
        new["cycle.prior.alive"] = cut.keep
        new["policy.core"] = cut.legalise(torch.zeros_like(cut.keep), new["cycle.prior.switch"])
    return new


@dataclass
class _Migration:
    old: Coupling
    network: Prunable
    batches: list[Batch]

    def existing(self, keep: Tensor) -> np.ndarray:
        return np.logical_and.reduce(np.append(keep.numpy(), True)[self.old.lineages()])

    def renumbered(self, values: Tensor, otherwise: float) -> Tensor:
        """A unit gets the value of the old one at the same place, if there is one."""
        new, origins = self.network.coupling, np.full(self.network.coupling.count + 1, FIXED)
        for name, axes in new.state.items():
            for ours, theirs in zip(axes, self.old.state[name], strict=True):
                np.maximum.at(origins, new.units(ours), self.old.units(theirs))
        joins = {branch.join.name: unit for unit, branch in self.old.branches.items()}
        for unit, branch in new.branches.items():
            origins[unit] = joins.get(branch.join.name, FIXED)
        return torch.cat([values, values.new_full([1], otherwise)])[origins[:-1]]

    def embedded(self, name: str, part: Tensor, dense: Tensor, exists: np.ndarray) -> Tensor:
        stay = [np.flatnonzero(exists[self.old.units(ids)]) for ids in self.old.state[name]]
        if tuple(map(len, stay)) != part.shape:
            raise OtherUnits
        dense[tuple(map(torch.from_numpy, np.ix_(*stay)))] = part.to(dense)
        return dense

    @torch.no_grad()
    def recut(self, keep: Tensor, saved: State, start: State) -> Prunable:
        network, exists, old = copy.copy(self.network), self.existing(keep), self.old
        network.model = copy_model(network.model)
        network.model.load_state_dict(start, strict=False)
        tensors = named_tensors(network.model)
        for name in saved.keys() & tensors.keys():
            self.embedded(name, saved[name], tensors[name], exists)
        if not all(name in tensors or name.startswith("surgery.") for name in saved):
            raise OtherUnits
        for layer in old.flow.layers:
            if (weight := tensors.get(str(layer.weight.target))) is not None:
                stays = torch.from_numpy(exists[old.columns(layer)])
                weight.mul_(along(stays, weight, layer.weight_in_axis))
        self._add_corrections(network, within(saved, "surgery"), exists)
        wanted = self.renumbered(torch.from_numpy(exists[:-1]), True)
        repair = network.mean_repair(self.batches)
        network.cut(network.legalise(wanted, torch.zeros(len(wanted))), repair)
        return network

    def _add_corrections(self, network: Prunable, buffers: State, exists: np.ndarray) -> None:
        """They are named for nodes, such as `conv2d_3_offset`, that were numbered in order."""
        old, waiting = self.old, sorted(buffers, key=_place)

        def take(operator: str, kind: str) -> Tensor | None:
            names = [n for n in waiting if re.fullmatch(rf"{operator}(_\d+)?_{kind}", n)]
            return buffers[waiting.pop(waiting.index(names[0]))] if names else None

        counts: dict[str, int] = {}
        for layer in old.layers:
            number = counts[op_name(layer.node)] = counts.get(op_name(layer.node), -1) + 1
            name = f"{op_name(layer.node)}{f'_{number}' * bool(number)}_offset"
            if name in buffers:
                bias = _bias(network, module_of(layer))
                _add(bias, buffers[name], exists[old.outputs(layer)])
        for unit, branch in old.branches.items():
            scaled, factor = _last_affine(branch, network)
            in_place = "_" * ("in_place" in branch.join.meta)
            if exists[unit] and not linear_in(branch.end):
                # Through an activation that is not like ReLU, training must mend what this misses.
                scale = take(f"{op_name(branch.end)}_?", "scale")
                for tensor in scaled if scale is not None else ():
                    tensor.mul_(float(scale))  # type: ignore[arg-type]
            elif not exists[unit] and exists[old.parents[unit]] and scaled:
                for tensor in scaled:
                    tensor.zero_()
                offset = take(f"add{in_place}", "offset")
                axes = [old.units(ids) for ids in old.flow.axes[branch.join]]
                if offset is not None and len(scaled) > 1:
                    bias = scaled[1]
                    units = next((x for x in axes if len(x) == len(bias)), np.array([FIXED]))
                    _add(bias, offset, exists[units], factor)


def _place(name: str) -> int:
    return int(re.sub(r"^.*?(_(\d+))?_[a-z]+$", r"0\2", name))


def _bias(network: Prunable, path: str) -> Tensor:
    if (layer := network.model.get_submodule(path)).bias is None:
        (added := Plan(biases=[path])).apply(network.model)
        network.plan = network.plan.then(added)
    return layer.bias  # type: ignore[return-value]


def _add(bias: Tensor, offset: Tensor, stays: np.ndarray, factor: Tensor | float = 1.0) -> None:
    change = torch.zeros_like(bias)
    change[torch.from_numpy(stays).expand(len(bias))] = offset.flatten().to(bias)
    bias += (change / factor).nan_to_num(0, 0, 0)


def _last_affine(branch: ResidualBranch, network: Prunable) -> tuple[list[Tensor], Tensor | float]:
    """The weight and bias nearest to the branch's end, and what multiplies their result."""
    tensors, node, factor = named_tensors(network.model), branch.end, 1.0
    while node in branch.body and node.op == "call_function":
        if op_name(node) == "mul":
            for given in node.args:
                if is_private_state(given):
                    factor = factor * tensors[given.target].flatten()  # type: ignore[union-attr, index, assignment]
                factor *= given if isinstance(given, float | int) else 1
        elif len(names := linear_in(node)) == 2 and linear_in(node) != linear_in(node.args[0]):
            return [tensors[name] for name in names if name in tensors], factor
        sources = [x for x in node.all_input_nodes if x.op == "call_function"]
        if not sources:
            break
        node = sources[0]
    return [], factor
