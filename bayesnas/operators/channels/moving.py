"""Channel rules of the operators that only move data: views, concat, split and padding."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import torch
from torch.fx import Node, map_arg

from bayesnas.graph.attributes import Traced
from bayesnas.graph.nodes import argument, arguments, describe, is_state, op_name, shape
from bayesnas.operators.channels.flow import Axes, Flow, NoRule

SELECTION = "select.index"  # the buffer with which a linear layer picks its input features


def item(flow: Flow, node: Node) -> Any:
    return flow.inputs(node)[0][arguments(node)[1]]


def reshape(flow: Flow, node: Node) -> Axes:
    result = flow.fresh(shape(node))
    if 0 in shape(node):
        raise NoRule
    for before, after in _matching_runs(flow.inputs(node)[0], result):
        flat = flow.ties.new(prod(map(len, before)))
        for factors in before, after:
            flow.ties.grid(flat, factors, f"regrouped by {describe(node)}")
    if op_name(node) == "reshape":
        _given(flow, node, arguments(node)[1], result)
    elif op_name(node) == "unflatten":
        _, axis, sizes = arguments(node)
        _given(flow, node, sizes, result[axis % len(flow.inputs(node)[0]) :])
    elif op_name(node) == "reshape_as":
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


def _given(flow: Flow, node: Node, sizes: list[int], axes: Axes) -> None:
    flow.sized.append((node, [ids for size, ids in zip(sizes, axes, strict=False) if size > 0]))


def expand(flow: Flow, node: Node) -> Axes:
    result = flow.broadcast(flow.inputs(node)[:1], shape(node))
    _given(flow, node, arguments(node)[1], result)
    return result


def repeat(flow: Flow, node: Node) -> Axes:
    x, times = flow.inputs(node)[0], arguments(node)[1]
    result = [*flow.fresh((1,) * (len(times) - len(x))), *x]
    for axis, count in enumerate(times):
        if count > 1:
            result[axis] = np.tile(result[axis], count)
    return result


def repeat_interleave(flow: Flow, node: Node) -> Axes:
    times, axis = argument(node, "repeats"), argument(node, "dim")
    if not isinstance(times, int) or axis is None:
        raise NoRule
    result = list(flow.inputs(node)[0])
    result[axis] = result[axis].repeat(times)
    return result


def made(flow: Flow, node: Node) -> Axes:
    """A tensor of a given size, such as `zeros`."""
    result = flow.fresh(shape(node))
    flow.sized.append((node, result))
    return result


def permute(flow: Flow, node: Node) -> Axes:
    """For any operator that reorders axes: their strides show where each one goes."""
    x = flow.inputs(node)[0]
    probe = torch.empty_strided([2] * len(x), list(range(1, len(x) + 1)))
    moved = node.target(*map_arg(node.args, lambda _: probe))  # type: ignore[operator]
    return [x[stride - 1] for stride in moved.stride()]


def concatenate(flow: Flow, node: Node) -> Axes:
    sources, axis = arguments(node)
    # PyTorch passes over empty vectors, which is how a decoder's cache starts.
    sizes, parts = shape(node), [flow.axes[x] for x in sources if shape(x) != (0,)]
    axis %= len(sizes)
    if op_name(node) == "stack":
        joined = flow.ties.new(len(parts))
        flow.ties.fix([joined], f"stacked by {describe(node)}")
    elif parts and all(len(part) == len(sizes) for part in parts):
        joined = np.concatenate([part[axis] for part in parts])
        parts = [part[:axis] + part[axis + 1 :] for part in parts]
    else:
        raise NoRule
    result = flow.broadcast(parts, sizes[:axis] + sizes[axis + 1 :])
    result.insert(axis, joined)
    return result


def split(flow: Flow, node: Node) -> list[Axes]:
    x, (_, how, axis) = flow.inputs(node)[0], arguments(node)
    axis %= len(x)
    pieces = np.split(x[axis], np.cumsum([sizes[axis] for sizes in shape(node)])[:-1])
    if isinstance(how, int):
        flow.balanced[node] = [piece for piece in pieces if len(piece) == len(pieces[0])]
    if op_name(node) in ("split", "split_with_sizes"):
        flow.sized.append((node, pieces[:1] if isinstance(how, int) else pieces))
    return [[*x[:axis], piece, *x[axis + 1 :]] for piece in pieces]


def slice_axis(flow: Flow, node: Node) -> Axes:
    _, axis, start, _, *step = arguments(node)
    if step not in ([], [1]) or len(node.all_input_nodes) > 1:
        return flow.mix(node, [axis], "indexed by")
    result = list(flow.inputs(node)[0])
    whole, before = result[axis], result[axis][: start or 0]
    result[axis] = inside = whole[len(before) :][: shape(node)[axis]]
    end = inside if op_name(node) == "narrow" else whole[: len(before) + len(inside)]
    flow.sized.append((node, [before, end]))
    named = any(isinstance(number, Traced) for number in node.meta["integers"])
    if 2 * len(inside) == len(whole) and not named:  # `x[:, : x.shape[1] // 2]`
        flow.balanced[node] = np.split(whole, 2)
    return result


def select(flow: Flow, node: Node) -> Axes:
    return flow.mix(node, arguments(node)[1:2], "indexed by")


def is_selection(node: Node) -> bool:
    """Whether an earlier compression put `node` in front of a linear layer."""
    index = arguments(node)[2] if op_name(node) == "index_select" else None
    return is_state(index) and str(index.target).endswith(SELECTION)  # type: ignore[union-attr]


def index_select(flow: Flow, node: Node) -> Axes:
    if not is_selection(node):
        return select(flow, node)
    *leading, features = flow.inputs(node)[0]
    return [*leading, features[flow.tensors[arguments(node)[2]].cpu().numpy()]]


def roll(flow: Flow, node: Node) -> Axes:
    if not arguments(node)[2]:
        raise NoRule
    return flow.mix(node, arguments(node)[2])


def unbind(flow: Flow, node: Node) -> list[Axes]:
    result = list(flow.inputs(node)[0])
    flow.ties.fix([result.pop(arguments(node)[1])], f"indexed by {describe(node)}")
    return [result] * len(shape(node))


def look_up(flow: Flow, node: Node) -> Axes:
    """Indices on adjacent axes, as into a table of relative positions for each head."""
    x, indices = flow.inputs(node)[0], arguments(node)[1]
    first = next(axis for axis, index in enumerate(indices) if index is not None)
    given = indices[first:]
    if not all(index is not None and index.meta["val"].dtype != torch.bool for index in given):
        raise NoRule
    picked = flow.fresh(shape(node)[first : len(shape(node)) - len(x) + len(indices)])
    touched = [*x[first : len(indices)], *picked, *(ids for i in given for ids in flow.axes[i])]
    flow.ties.fix(touched, f"indexed by {describe(node)}")
    return [*x[:first], *picked, *x[len(indices) :]]


def pad(flow: Flow, node: Node) -> Axes:
    amounts, mode = arguments(node)[1:3]
    if min(amounts) < 0 or (op_name(node) == "pad" and mode != "constant"):
        return flow.mix(node, range(-len(amounts) // 2, 0))
    result, margins = list(flow.inputs(node)[0]), flow.fresh(tuple(amounts))
    for back, (before, after) in enumerate(zip(margins[::2], margins[1::2], strict=True), 1):
        result[-back] = np.concatenate([before, result[-back], after])
    flow.sized.append((node, margins))
    return result


def pixel_shuffle(flow: Flow, node: Node) -> Axes:
    """A channel of the fine image is a run of channels of the coarse one."""
    channels, run = flow.inputs(node)[0][-3], arguments(node)[1] ** 2
    result = flow.mix(node, [-2, -1])
    if op_name(node) == "pixel_unshuffle":
        result[-3] = channels.repeat(run)
    else:
        result[-3] = channels[::run]
        flow.ties.tie(channels, result[-3].repeat(run))
    return result


def overwrite(flow: Flow, node: Node) -> Axes:
    base, old, new = flow.inputs(node)[:3]
    flow.broadcast([old, new], shape(node.args[1]))
    return base
