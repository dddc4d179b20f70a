"""A network that can be gated, folded and cut, again and again."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, fx, nn

from bayesnas.errors import UserError
from bayesnas.graph.carry import carry_means
from bayesnas.graph.compare import TOLERANCE, mismatch
from bayesnas.graph.cost_model import Cost, mac_cost, parameter_cost, work_cost
from bayesnas.graph.coupling import Coupling
from bayesnas.graph.fold import fold
from bayesnas.graph.gating import FixedGates, Gated
from bayesnas.graph.latency import operator_picoseconds
from bayesnas.graph.network import Network
from bayesnas.graph.nodes import is_state
from bayesnas.graph.pools import guard_padded_pools
from bayesnas.graph.recurrent import fused
from bayesnas.graph.redundancy import Novelty
from bayesnas.graph.rewrite import Rewritten, offset_name, rewrite, scale_name
from bayesnas.graph.trace import trace
from bayesnas.graph.units import Mask, Units
from bayesnas.graph.zeros import active_units


@dataclass(frozen=True)
class Kept:
    """The indices that a cut kept along each axis of a tensor; whole axes are not listed."""

    indices: dict[int, Tensor]

    def __call__(self, tensor: Tensor) -> Tensor:
        """The kept part of `tensor`, such as a momentum buffer, in the same memory format."""
        channels_last = tensor.dim() == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()
        for axis, index in self.indices.items():
            tensor = tensor.index_select(axis, index.to(tensor.device))
        return tensor.contiguous(memory_format=torch.channels_last) if channels_last else tensor


@dataclass(frozen=True)
class Cut:
    kept: dict[str, Kept]
    """For each parameter and buffer that is left, by name."""
    mismatch: float
    """The relative difference between the cut network and the masked one."""


class Prunable:
    """A trainable copy of `model` whose channels, heads, features and branches can be removed.

    Units keep their numbers for good, so masks, gates and costs never change length.
    `select_features` makes a unit of each input of a linear layer that reads the model's input or
    a flattened feature map. `cut_layer_norms` also frees channels that a layer norm spans; it is
    off by default because no gate gradient sees how removing one shifts the norm's statistics.

    >>> network = Prunable(model, example)
    >>> keep = network.legalise(scores > threshold, scores, multiple=8)
    >>> network.cut(keep)
    >>> count_macs(network.model, example) == network.macs(keep)
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        *,
        select_features: bool = True,
        cut_layer_norms: bool = False,
    ) -> None:
        self._example = example[:2].detach().clone()
        traced = trace(model, self._example)
        self._subgraphs = traced.subgraphs
        self._coupling = Coupling(
            traced.graph, cut_layer_norms=cut_layer_norms, select_features=select_features
        )
        self._units = Units(self._coupling)
        self.groups = self._units.groups
        self.left_whole = self._coupling.left_whole()
        self.macs = mac_cost(self._coupling)
        self.params = parameter_cost(self._coupling, traced.state)
        self.keep = torch.ones(len(self._units), dtype=torch.bool)
        """The units that `model` still has, on the CPU."""
        self.model = self._build(self._exists, traced.state).train(model.training)

    def gated(self, gates: nn.Module) -> Gated:
        """`model` under `gates()`, `[1 or batch, units]`. Ask again after `cut` or `fold`."""
        return self._gate(self.model, gates)[0]

    def legalise(self, keep: Tensor, scores: Tensor, multiple: int = 1) -> Tensor:
        """The nearest mask that `cut` accepts.

        Units that are already cut, or that nothing would read, go. The highest `scores` come back
        until no layer is empty and each group's width is a multiple of `multiple` or all it has.
        Features, and groups narrower than `multiple`, are not rounded.
        """
        return self._units.legalise(keep, scores, multiple, self.keep)

    def widths(self) -> dict[str, int]:
        """The outputs that each layer has now; 0 in a removed branch. A recurrent layer has an
        entry for each layer and direction in it, with its hidden units.
        """
        coupling, exists = self._coupling, self._exists
        return {
            layer.name: int(exists[coupling.units(coupling.flow.outputs(layer))].sum())
            * int(exists[coupling.enclosing_branch(layer.node)])
            for layer in coupling.flow.layers
        }

    def layer_weights(self) -> dict[str, Tensor]:
        """The weight of each convolution and linear layer that is left, by parameter name."""
        parameters = dict(self.model.named_parameters())
        names = (str(layer.weight.target) for layer in self._coupling.flow.layers)
        return {name: parameters[name] for name in names if name in parameters}

    def time_cost(self, inputs: Tensor) -> Cost:
        """Picoseconds for `inputs`, were each operator's time in proportion to its widths.

        Ask before the first cut.
        """
        graph = self._coupling.graph
        return work_cost(self._coupling, operator_picoseconds(self.model, graph, inputs))

    def novelty(self, inputs: Tensor, scores: Tensor) -> Tensor:
        """For each unit, the share of its effect that a cut with `refit` would not make up for."""
        gated, rewritten = self._gate(self.model, FixedGates(self._as_gates(self.keep)))
        layers = {rewritten.copies.get(layer.node): layer for layer in self._coupling.flow.layers}
        novelty = Novelty(self._coupling, self._exists, scores)

        def visit(node: fx.Node, args: tuple[Tensor, ...], result: Tensor) -> None:
            if node in layers:
                novelty.add(layers[node], layers[node].operands(args, result))

        gated.observe(rewritten, inputs, visit)
        return novelty.shares()

    def active(self) -> Tensor:
        """The units that zeros in the weights have left neither unread nor constant."""
        return torch.from_numpy(active_units(self._coupling, self._exists, self._state())[:-1])

    def fold(self, gates: Tensor) -> None:
        """Make `model` compute what it did under `gates`, `[units]`. Parameters keep identity."""
        state = self._state()
        fold(self._coupling, self._exists, state, self._as_gates(gates))
        self.model = self._build(self._exists, state).train(self.model.training)

    def cut(
        self,
        keep: Tensor,
        *,
        carry: Tensor | None = None,
        gates: Tensor | None = None,
        refit: bool = False,
    ) -> Cut:
        """Replace `model` by a new one with only the units in `keep`; the old one is untouched.

        With `carry`, a batch of inputs, the mean that each removed unit contributed in eval mode
        (under `gates`, `[units]`, if given) moves into the next bias. With `refit` too, each layer
        reads a least-squares estimate of what it loses. The result is always checked against the
        masked network.
        """
        if refit and gates is not None:
            raise ValueError("fold the gates before a cut with refit")
        before, after = self._exists, self._units.existing(keep)
        if (after & ~before).any():
            raise ValueError("keep asks for units that an earlier cut removed")
        if emptied := self._units.emptied(after):
            raise UserError(f"this cut leaves {emptied} no channels; legalise the mask first")
        state = {name: _like(old, old.detach().clone()) for name, old in self._state().items()}
        if carry is not None:
            values = self._as_gates(self.keep if gates is None else gates)
            gated, rewritten = self._gate(self.model, FixedGates(values))
            carry_means(self._coupling, gated, rewritten, carry, before, after, state, refit)
        masked = self._gate(self._build(before, state), FixedGates(self._as_gates(keep)))[0]

        kept = self._kept(state, before, after)
        smaller = {name: _like(state[name], kept[name](state[name].detach())) for name in kept}
        model = self._build(after, smaller).train(self.model.training)
        error = mismatch(model, masked, self._example.to(self._device))
        if not error <= TOLERANCE:
            raise RuntimeError(
                f"the cut network differs from the masked one by {error:.2g} of its output; "
                "unless training has diverged, this is a bug in a coupling rule"
            )
        self.model, self.keep = model, torch.from_numpy(after[:-1])
        return Cut(kept, error)

    def restore(self, keep: Tensor, state: Mapping[str, Tensor]) -> None:
        """Resume a new `Prunable` from a saved `keep` and `model.state_dict()`."""
        self.cut(keep)
        ours = self._state()
        corrections = {n: t.to(self._device, copy=True) for n, t in state.items() if n not in ours}
        self.model = self._build(self._exists, ours | corrections).train(self.model.training)
        self.model.load_state_dict(state)

    @property
    def _exists(self) -> Mask:
        return self._units.existing(self.keep)

    @property
    def _device(self) -> torch.device:
        return next(self.model.parameters(), self._example).device

    def _state(self) -> dict[str, Tensor]:
        return dict(self.model.state_dict(keep_vars=True))

    def _as_gates(self, values: Tensor) -> Tensor:
        if values.shape != self.keep.shape:
            raise ValueError(f"gates must be {len(self.keep)} values, not {values.shape}")
        return values.detach().to(next(self.model.parameters(), self._example))

    def _build(self, exists: Mask, state: Mapping[str, Tensor]) -> Network:
        rewritten = rewrite(self._coupling, exists, state)
        device = next(iter(state.values()), self._example).device
        if device.type == "cuda":
            guard_padded_pools(rewritten.graph)
        indices = {name: index.to(device) for name, index in rewritten.indices.items()}
        return Network(fused(rewritten.graph), state, {**self._subgraphs, **indices})

    def _gate(self, model: Network, gates: nn.Module) -> tuple[Gated, Rewritten]:
        exists = self._exists
        rewritten = rewrite(self._coupling, exists, model.state_dict())
        return Gated(model, gates, self._coupling, exists, rewritten, self._device), rewritten

    def _kept(self, state: Mapping[str, Tensor], before: Mask, after: Mask) -> dict[str, Kept]:
        coupling, kept = self._coupling, {}
        for node in coupling.graph.nodes:
            if not after[coupling.enclosing_branch(node)]:
                continue
            names = [node.target] if is_state(node) else [offset_name(node), scale_name(node)]
            for name in filter(state.__contains__, names):
                indices = {}
                for axis, size in enumerate(state[name].shape):
                    units = coupling.units(coupling.flow.axes[node][axis])
                    stays = after[units[before[units]]]
                    if size > 1 and not stays.all():
                        indices[axis] = torch.from_numpy(np.flatnonzero(stays))
                kept[name] = Kept(indices)
        return kept


def _like(old: Tensor, data: Tensor) -> Tensor:
    return nn.Parameter(data, old.requires_grad) if isinstance(old, nn.Parameter) else data
