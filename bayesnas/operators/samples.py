"""Where the samples lie in each activation, as operators reshape and permute the batch."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from bayesnas.graph.nodes import argument, arguments
from bayesnas.operators.equations import labels_of


class SampleAxis(NamedTuple):
    """Index `i` along `dim` belongs to sample `(i // inner) % samples`."""

    dim: int
    inner: int
    samples: int

    def first(self, tensor: Tensor) -> Tensor:
        """A view of `tensor` as [samples, ...], with what is left of `dim` as two axes in place."""
        return tensor.unflatten(self.dim, (-1, self.samples, self.inner)).movedim(self.dim + 1, 0)


class SamplesMixed(Exception):
    """An operator combines the values of different samples."""


# From a node and the sample axes of its activations to its own. None means that it is not known.
Follow = Callable[[Node, Mapping[Node, SampleAxis]], SampleAxis | None]


def shape_of(node: Any) -> torch.Size:
    """The captured shape of a node's result, or of the first of its results."""
    value = node.meta["val"]
    return (value[0] if isinstance(value, list | tuple) else value).shape


def aligned(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    """For operators that keep the axes in place, counted from the last as in broadcasting."""
    shape = shape_of(node)
    found = set()
    for source, axis in axes.items():
        dim = axis.dim + len(shape) - len(shape_of(source))
        if dim < 0 or shape[dim] != shape_of(source)[axis.dim]:
            return None
        found.add(axis._replace(dim=dim))
    return found.pop() if len(found) == 1 else None


def first_operand(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    """For layers whose other operands are weights."""
    return aligned(node, axes) if list(axes) == [node.args[0]] else None


def reshaped(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    source = node.all_input_nodes[0]
    if source not in axes:
        return None
    axis = axes[source]
    stride = axis.inner * math.prod(shape_of(source)[axis.dim + 1 :])
    shape = shape_of(node)
    for dim in range(len(shape)):
        inner, remainder = divmod(stride, math.prod(shape[dim + 1 :]))
        if inner and not remainder and shape[dim] % (inner * axis.samples) == 0:
            return axis._replace(dim=dim, inner=inner)
    return None


def viewed(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    """For views: give the sample axis alone a stride, and see where that goes."""
    ((source, axis),) = axes.items()
    shape = shape_of(source)
    strides = [int(dim == axis.dim) for dim in range(len(shape))]
    probe = torch.empty(shape[axis.dim]).as_strided(shape, strides)
    view = node.target(*map_arg(node.args, lambda _: probe), **node.kwargs)  # type: ignore[operator]
    view = view[0] if isinstance(view, list | tuple) else view
    for dim, size_and_stride in enumerate(zip(view.shape, view.stride(), strict=True)):
        if size_and_stride == (shape[axis.dim], 1):
            return axis._replace(dim=dim)
    return None


def stacked(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    axis, *others = set(axes.values())
    new_dim = argument(node, "dim") % len(shape_of(node))
    return None if others else axis._replace(dim=axis.dim + (new_dim <= axis.dim))


def indexed(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    """For `x[:, i, j]`: adjacent indices that all come after the sample axis."""
    axis = axes.get(node.all_input_nodes[0])
    dims = [dim for dim, index in enumerate(argument(node, "indices")) if index is not None]
    adjacent = dims[-1] - dims[0] == len(dims) - 1
    return axis if len(axes) == 1 and axis and adjacent and axis.dim < dims[0] else None


def looked_up(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    return axes.get(argument(node, "indices")) if len(axes) == 1 else None


def across_dims(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    """For operators that combine values along their argument `dim`, or all values without one."""
    if argument(node, "other") is not None:  # the pointwise forms of max and min
        return aligned(node, axes)
    ((source, axis),) = axes.items()
    rank = len(shape_of(source))
    given = argument(node, "dim")
    dims = [dim % rank for dim in ([given] if isinstance(given, int) else given or range(rank))]
    if axis.dim in dims:
        raise SamplesMixed
    dropped = sum(dim < axis.dim for dim in dims) if len(shape_of(node)) < rank else 0
    return axis._replace(dim=axis.dim - dropped)


def one_image_a_sample(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    axis = first_operand(node, axes)
    batched = len(shape_of(node)) == len(shape_of(node.args[1]))
    return axis if batched and axis == (0, 1, shape_of(node)[0]) else None


def rows_of_product(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    """Samples lie along the batch axes of `a @ b` or, if `b` is one matrix, the rows of `a`."""
    operands: Any = node.args[-2:]  # `addmm` has its bias first
    ranks = [len(shape_of(operand)) for operand in operands]
    if ranks[1] == 2 and ranks[0] >= 2:
        return axes[operands[0]] if list(axes) == [operands[0]] else None
    found = {axes.get(operand) for operand in operands}
    axis = found.pop()
    return axis if axis and not found and ranks[0] == ranks[1] > axis.dim + 2 else None


def labelled(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    """For `einsum`."""
    terms, result = labels_of(node)
    pairs = zip(terms, arguments(node)[1:], strict=True)
    found = {(term[axes[x].dim], axes[x]._replace(dim=0)) for term, x in pairs if x in axes}
    label, axis = found.pop()
    return axis._replace(dim=result.index(label)) if label in result and not found else None


def batch_axes(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    """For attention, which mixes along its last two axes."""
    axis = aligned(node, axes)
    return axis if axis and axis.dim < len(shape_of(node)) - 2 else None


def unless_batch_statistics(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    axis = first_operand(node, axes)
    if argument(node, "training") and axis and axis.dim != 1:
        raise SamplesMixed
    return axis


def written_into(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    """The samples stay where the tensor has them, if each is written from its own values."""
    base, old, new = (axes.get(x) for x in arguments(node)[:3])
    return base if old and new in (old, None) else None


def unknown(node: Node, axes: Mapping[Node, SampleAxis]) -> None:
    return None


def first_in_time(node: Node, axes: Mapping[Node, SampleAxis]) -> SampleAxis | None:
    """For a recurrent pass, whose outputs are `[time, batch, units]` like what drives it."""
    return axes.get(node.all_input_nodes[0])
