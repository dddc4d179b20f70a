"""Where the samples of a batch lie in each tensor, after transposes and window partitions."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from bayesnas.graph.nodes import RESHAPES, op_name, shape


class SampleLayout(NamedTuple):
    """Position `i` on `axis` belongs to sample `i // run % batch`."""

    axis: int
    run: int


def sample_layout(node: Node) -> SampleLayout | None:
    """None unless exactly one axis grows with the batch."""
    return node.meta.get("samples")


def find_sample_layouts(graph: fx.Graph) -> None:
    """Record each node's layout, from the symbolic shapes that export left."""
    for node in graph.nodes:
        value = node.meta.get("val")
        sizes = value.shape if isinstance(value, Tensor) else ()
        growing = [axis for axis, size in enumerate(sizes) if isinstance(size, torch.SymInt)]
        sources = [(n, layout) for n in node.all_input_nodes if (layout := sample_layout(n))]
        if isinstance(value, list | tuple) and sources:
            node.meta["samples"] = sources[0][1]
        if len(growing) != 1:
            continue
        axis, run = growing[0], 1
        if sources and shape(node)[axis] > 1:
            source, layout = sources[0]
            run = layout.run
            if op_name(node) in RESHAPES:
                # A reshape keeps the number of elements between one sample and the next.
                stride = run * prod(shape(source)[layout.axis + 1 :])
                run = stride // prod(shape(node)[axis + 1 :])
        if run and shape(node)[axis] % run == 0:
            node.meta["samples"] = SampleLayout(axis, run)


def spread(values: Tensor, x: Tensor, layout: tuple[int, int], axis: int) -> Tensor:
    """Shape `values`, `[1 or batch, n]`, to broadcast against `x` with `n` along `axis`."""
    sample_axis, run = layout
    sizes = [1] * x.dim()
    sizes[axis] = values.shape[1]
    if values.shape[0] != 1:
        if x.shape[sample_axis] != values.shape[0]:
            values = values.repeat_interleave(run, dim=0)
            values = values.repeat(x.shape[sample_axis] // values.shape[0], 1)
        sizes[sample_axis] = values.shape[0]
        if axis < sample_axis:
            values = values.t()
    return values.reshape(sizes).to(x.dtype)
