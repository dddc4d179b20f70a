"""The places where gates act: the weights that read units, and the ends of branches."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from bayesnas.graph.nodes import shape
from bayesnas.operators.channels.flow import Layer
from bayesnas.operators.channels.positions import Ids
from bayesnas.operators.following import sample_axes
from bayesnas.surgery.coupling import FIXED, Coupling
from bayesnas.surgery.mapping import TRAINING_SAMPLES, ModelMap
from bayesnas.surgery.units import Mask


class SampleLayout(NamedTuple):
    """Each sample has `run` positions in a row along `axis`; with None, an equal share of all."""

    axis: int
    run: int | None


@dataclass(frozen=True)
class LayerSite:
    """A weight, and the units of its columns. `calls` are its uses in eval mode."""

    layer: Layer
    calls: list[Layer]
    units: Ids
    layout: SampleLayout | None

    @property
    def axis(self) -> int:
        """Of the channels, from the end: a single sample may have lost its batch axis."""
        return self.layer.data_axis - len(shape(self.layer.source))


@dataclass(frozen=True)
class Sites:
    layers: dict[str, LayerSite]  # by the weight's name
    branches: dict[int, SampleLayout | None]  # by unit

    @staticmethod
    def of(mapped: ModelMap, coupling: Coupling) -> "Sites":
        training = mapped.training
        calls = [node for node in training.graph.nodes if node.op == "call_function"]
        axes = sample_axes(training.inputs, calls, TRAINING_SAMPLES, guessing=True)

        def layout(node: Node | None) -> SampleLayout | None:
            if node is None or (found := axes.get(node)) is None:
                return None
            outermost = found.inner * found.samples == shape(node)[found.dim]
            return SampleLayout(found.dim, None if outermost else found.inner)

        uses, layers = defaultdict(list), {}
        for layer in coupling.flow.layers:
            if (coupling.columns(layer) != FIXED).any():
                uses[str(layer.weight.target)].append(layer)
        for name, all_ in uses.items():
            found = layout(all_[-1].source)
            found = None if found and found.axis == all_[-1].data_axis else found
            inferring = [layer for layer in all_ if layer.node.graph is coupling.graph]
            layers[name] = LayerSite(all_[0], inferring, coupling.columns(all_[0]), found)
        results = {call.path: call.result for call in training.calls}
        removable = {unit: branch for unit, branch in coupling.branches.items() if branch.calls}
        return Sites(layers, {u: layout(results.get(b.path)) for u, b in removable.items()})

    def within(self, coupling: Coupling, exists: Mask) -> "Sites":
        layers = {
            name: replace(site, units=site.units[exists[site.units]])
            for name, site in self.layers.items()
            if exists[coupling.removing_branch(name)]
        }
        return Sites(layers, {unit: x for unit, x in self.branches.items() if exists[unit]})


def along(values: Tensor, tensor: Tensor, axis: int) -> Tensor:
    """Shape `values` to broadcast along one axis of `tensor`."""
    return values.reshape(-1, *(1,) * (tensor.dim() - axis % tensor.dim() - 1)).to(tensor)


def spread(values: Tensor, x: Tensor, layout: SampleLayout | None, axis: int | None) -> Tensor:
    """Shape `values`, `[batch, n]`, to broadcast against `x` with `n` along `axis`.

    Where the samples cannot be told apart, the first one's values serve them all. The square of
    that one gradient still has the right mean, as the samples' random signs are independent.
    """
    sizes, samples = [1] * x.dim(), len(values)
    if axis is not None:
        sizes[axis] = values.shape[1]
    if layout is None or layout.axis >= x.dim() or x.shape[layout.axis] % samples:
        return values[0].reshape(sizes).to(x.dtype)
    sizes[layout.axis] = length = x.shape[layout.axis]
    if length != samples:
        values = values.repeat_interleave(layout.run or length // samples, dim=0)
        values = values.repeat(length // len(values), 1)
    before = axis is not None and axis % x.dim() < layout.axis
    return (values.t() if before else values).reshape(sizes).to(x.dtype)


def by_sample(values: Tensor, layout: SampleLayout | None, axis: int, samples: int) -> Tensor:
    """The reverse of `spread`: `[samples, n]`, or one row where they cannot be told apart."""
    width = values.shape[axis]
    if layout is None or layout.axis >= values.dim() or layout.axis == axis % values.dim():
        return values.movedim(axis, -1).reshape(-1, width).sum(0, keepdim=True)
    length = values.shape[layout.axis]
    rows = values.movedim((layout.axis, axis), (0, -1)).reshape(length, -1, width).sum(1)
    run = layout.run if length != samples and layout.run else max(length // samples, 1)
    if length % (samples * run):
        return rows.sum(0, keepdim=True)
    return rows.view(-1, samples, run, width).sum((0, 2))
