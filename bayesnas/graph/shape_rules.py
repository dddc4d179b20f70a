"""Coupling rules of the operators that only move data: views, concat, split and padding."""

import operator
from collections.abc import Iterator
from math import prod

import numpy as np
import torch
from torch.fx import Node

from bayesnas.graph.flow import Axes, Count, Flow, NoRule, rule
from bayesnas.graph.nodes import RESHAPES, arguments, call_before, describe, op_name, shape
from bayesnas.graph.samples import sample_layout


@rule(*RESHAPES)
def reshape(flow: Flow, node: Node) -> Axes:
    result = flow.fresh(shape(node))
    if 0 in shape(node):
        raise NoRule
    for before, after in _matching_runs(flow.inputs(node)[0], result):
        flat = flow.ties.new(prod(map(len, before)))
        for factors in before, after:
            flow.ties.grid(flat, factors, f"regrouped by {describe(node)}")
    if op_name(node) == "reshape":
        _resize(flow, node, 1, result)
    elif op_name(node) == "unflatten":
        _, axis, sizes = arguments(node)
        _resize(flow, node, 2, result[axis % len(flow.inputs(node)[0]) :][: len(sizes)])
    elif op_name(node).endswith("_as"):
        flow.broadcast([result, flow.inputs(node)[1]], shape(node))
    return result


def _matching_runs(source: Axes, result: Axes) -> Iterator[tuple[Axes, Axes]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    old, new = ([ids for ids in axes if len(ids) > 1] for axes in (source, result))
    while old:
        before, after = [old.pop(0)], [new.pop(0)]
        while excess := prod(map(len, before)) - prod(map(len, after)):
            (after if excess > 0 else before).append((new if excess > 0 else old).pop(0))
        yield before, after


def _resize(flow: Flow, node: Node, argument: int, axes: Axes) -> None:
    """Keep the list of sizes in `argument` equal to the lengths of `axes`."""

    def write(copy: Node, count: Count) -> None:
        sizes = list(arguments(copy)[argument])
        for position, (size, ids) in enumerate(zip(sizes, axes, strict=True)):
            if size == -1 or count(ids) == len(ids):
                continue
            sizes[position] = count(ids)
            if isinstance(size, Node):
                batch = call_before(copy, operator.floordiv, size, len(ids))
                sizes[position] = call_before(copy, operator.mul, batch, count(ids))
        copy.update_arg(argument, sizes)

    flow.resizers[node] = write


@rule("expand")
def expand(flow: Flow, node: Node) -> Axes:
    result = flow.broadcast(flow.inputs(node)[:1], shape(node))
    _resize(flow, node, 1, result)
    return result


@rule("zeros", "ones", "full", "new_zeros", "new_ones", "new_full")
def constant(flow: Flow, node: Node) -> Axes:
    result = flow.fresh(shape(node))
    _resize(flow, node, int(op_name(node).startswith("new_")), result)
    return result


@rule("sym_size")
def size(flow: Flow, node: Node) -> None:
    flow.ties.fix([flow.inputs(node)[0][arguments(node)[1]]], "the batch")


@rule("permute")
def permute(flow: Flow, node: Node) -> Axes:
    return [flow.inputs(node)[0][axis] for axis in arguments(node)[1]]


@rule("transpose", "swapaxes")
def transpose(flow: Flow, node: Node) -> Axes:
    result, (_, first, second) = list(flow.inputs(node)[0]), arguments(node)
    result[first], result[second] = result[second], result[first]
    return result


@rule("cat", "concat", "concatenate", "stack")
def concatenate(flow: Flow, node: Node) -> Axes:
    sources, axis = arguments(node)
    sizes, parts = shape(node), [flow.axes[source] for source in sources]
    axis %= len(sizes)
    if op_name(node) == "stack":
        joined = flow.ties.new(len(parts))
        flow.ties.fix([joined], f"stacked by {describe(node)}")
    elif all(len(part) == len(sizes) for part in parts):
        joined = np.concatenate([part[axis] for part in parts])
        parts = [part[:axis] + part[axis + 1 :] for part in parts]
    else:
        raise NoRule
    result = flow.broadcast(parts, sizes[:axis] + sizes[axis + 1 :])
    result.insert(axis, joined)
    return result


def _is_sample_axis(node: Node, axis: int) -> bool:
    layout = sample_layout(node)
    return layout is not None and layout.axis == axis % len(shape(node))


@rule("split", "split_with_sizes", "chunk", "tensor_split")
def split(flow: Flow, node: Node) -> list[Axes]:
    x, (source, _, axis) = flow.inputs(node)[0], arguments(node)
    if _is_sample_axis(source, axis):
        raise NoRule
    axis %= len(x)
    pieces = np.split(x[axis], np.cumsum([sizes[axis] for sizes in shape(node)])[:-1])

    def write(copy: Node, count: Count) -> None:
        copy.target = torch.ops.aten.split_with_sizes.default
        copy.args = (copy.args[0], [count(piece) for piece in pieces], axis)

    flow.resizers[node] = write
    return [[*x[:axis], piece, *x[axis + 1 :]] for piece in pieces]


@rule("slice", "narrow")
def slice_axis(flow: Flow, node: Node) -> Axes:
    source, axis, start, _, *step = arguments(node)
    if step not in ([], [1]) or len(node.all_input_nodes) > 1 or _is_sample_axis(source, axis):
        return flow.mix(node, [axis], "indexed by")
    result = list(flow.inputs(node)[0])
    before = result[axis][: start or 0]
    result[axis] = inside = result[axis][len(before) :][: shape(node)[axis]]

    def write(copy: Node, count: Count) -> None:
        copy.target = torch.ops.aten.slice.Tensor
        copy.args = (copy.args[0], axis, count(before), count(before) + count(inside))

    flow.resizers[node] = write
    return result


@rule("select")
def select(flow: Flow, node: Node) -> Axes:
    return flow.mix(node, arguments(node)[1:2], "indexed by")


@rule("roll")
def roll(flow: Flow, node: Node) -> Axes:
    if not arguments(node)[2]:
        raise NoRule
    return flow.mix(node, arguments(node)[2])


@rule("unbind")
def unbind(flow: Flow, node: Node) -> list[Axes]:
    result = list(flow.inputs(node)[0])
    flow.ties.fix([result.pop(arguments(node)[1])], f"indexed by {describe(node)}")
    return [result] * len(shape(node))


@rule("index")
def look_up(flow: Flow, node: Node) -> Axes:
    """One index tensor, as in a table of relative positions for each head."""
    x, (*skipped, index) = flow.inputs(node)[0], arguments(node)[1]
    axis = len(skipped)
    if any(skipped):
        raise NoRule
    result = [*x[:axis], *flow.axes[index], *x[axis + 1 :]]
    if tuple(map(len, result)) != shape(node):
        raise NoRule
    flow.ties.fix([x[axis], *flow.axes[index]], f"indexed by {describe(node)}")
    return result


@rule("pad", "constant_pad_nd")
def pad(flow: Flow, node: Node) -> Axes:
    amounts, mode = arguments(node)[1:3]
    if len(node.all_input_nodes) > 1:
        raise NoRule
    if min(amounts) < 0 or (op_name(node) == "pad" and mode != "constant"):
        return flow.mix(node, range(-len(amounts) // 2, 0))
    result, margins = list(flow.inputs(node)[0]), flow.fresh(tuple(amounts))
    for back, (before, after) in enumerate(zip(margins[::2], margins[1::2], strict=True), 1):
        result[-back] = np.concatenate([before, result[-back], after])
    _resize(flow, node, 1, margins)
    return result
