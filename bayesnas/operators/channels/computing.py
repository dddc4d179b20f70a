"""Channel rules of the operators that compute: layers, norms, pooling and attention."""

from typing import Any

import numpy as np
from torch.fx import Node
from torch.utils import _pytree as pytree

from bayesnas.graph.nodes import argument, arguments, describe, is_state, op_name, shape
from bayesnas.graph.recurrent_steps import KINDS
from bayesnas.operators.channels.flow import Axes, Flow, Layer, NoRule
from bayesnas.operators.channels.positions import Ids
from bayesnas.operators.equations import labels_of


def elementwise(flow: Flow, node: Node) -> Axes:
    if not isinstance(shape(node), tuple):
        raise NoRule
    operands = [flow.axes[source] for source in node.all_input_nodes]
    return flow.broadcast([axes for axes in operands if axes], shape(node))


def unchanged(flow: Flow, node: Node) -> Axes:
    return flow.inputs(node)[0]


def linear(flow: Flow, node: Node) -> Axes:
    return _dense(flow, node, *arguments(node), weight_in_axis=1)


def biased_product(flow: Flow, node: Node) -> Axes:
    """`addmm`, whose weight has its inputs first."""
    bias, source, weight = arguments(node)
    if node.kwargs:
        raise NoRule
    return _dense(flow, node, source, weight, bias, weight_in_axis=0)


def matrix_product(flow: Flow, node: Node) -> Axes:
    source, weight = arguments(node)
    if is_state(weight) and len(shape(weight)) == 2:
        return _dense(flow, node, source, weight, None, weight_in_axis=0)
    return product_of_activations(flow, node)


def product_of_activations(flow: Flow, node: Node) -> Axes:
    left, right = flow.inputs(node)
    if min(len(left), len(right)) < 2:
        raise NoRule
    flow.ties.fix([left[-1], right[-2]], f"summed over by {describe(node)}")
    return [*flow.broadcast([left[:-2], right[:-2]], shape(node)[:-2]), left[-2], right[-1]]


def _dense(
    flow: Flow, node: Node, source: Node, weight: Node, bias: Node | None, *, weight_in_axis: int
) -> Axes:
    x, matrix = flow.axes[source], flow.axes[weight]
    if len(matrix) != 2:
        raise NoRule
    rows, last = matrix[1 - weight_in_axis], len(x) - 1
    result = flow.broadcast([[*x[:-1], rows], flow.axes[bias] if bias else []], shape(node))
    flow.ties.tie(x[-1], matrix[weight_in_axis])
    flow.layers.append(Layer(node, source, weight, bias, last, last, weight_in_axis))
    return result


def einsum(flow: Flow, node: Node) -> Axes:
    (terms, result), operands = labels_of(node), arguments(node)[1:]
    lined_up: dict[str, list[Axes]] = {}
    for term, operand in zip(terms, operands, strict=True):
        for label, ids in zip(term, flow.axes[operand], strict=True):
            lined_up.setdefault(label, []).append([ids])
    axes = {
        label: flow.broadcast(same, (max(len(ids) for (ids,) in same),))[0]
        for label, same in lined_up.items()
    }
    summed = [label for label in axes if label not in result]
    for weight in range(2) if len(terms) == 2 and len(summed) == 1 else ():
        own, data = terms[weight], terms[1 - weight]
        written = set(own) - set(data)
        is_matrix = is_state(operands[weight]) and len(own) == 2 and len(written - {*summed}) == 1
        if is_matrix and summed[0] in own and data.count(summed[0]) == 1:
            places = data.index(summed[0]), result.index(written.pop()), own.index(summed[0])
            source = operands[1 - weight]
            flow.layers.append(Layer(node, source, operands[weight], None, *places))
            break
    else:
        flow.ties.fix([axes[label] for label in summed], f"summed over by {describe(node)}")
    return [axes[label] for label in result]


def convolution(flow: Flow, node: Node) -> Axes:
    x, weight, bias, *_ = flow.inputs(node)
    groups, transposed = arguments(node)[6], "transpose" in op_name(node)
    if len(x) != len(weight) or (transposed and groups > 1):
        raise NoRule
    filters, columns = weight[1::-1] if transposed else weight[:2]
    if groups == 1:
        flow.ties.tie(x[1], columns)
    else:
        group_ids = _split_into_groups(flow, node, groups, x[1], columns)
        members = flow.ties.new(len(filters) // groups)
        flow.ties.grid(filters, [group_ids, members], f"grouped by {describe(node)}")
    flow.ties.fix(weight[2:], "a kernel's extent")
    flow.broadcast([[filters], bias or []], (len(filters),))
    flow.layers.append(Layer(node, *arguments(node)[:3], 1, 1, 0 if transposed else 1))  # type: ignore[call-arg]
    return [x[0], filters, *flow.mix(node, range(2, len(x)))[2:]]


def recurrence(flow: Flow, node: Node) -> list[Axes]:
    """A unit owns a column of the recurrent weight, and a row for each part of its cell."""
    driven, (rows, units), biases, *_ = flow.inputs(node)
    source, weight, bias, first, kind = arguments(node)
    for owned in rows, driven[2], *(biases or ()):
        flow.ties.tie(owned, np.tile(units, len(rows) // len(units)))
    state = flow.broadcast(
        [[driven[1], units], *(flow.axes[part] for part in first or ())], shape(node)[1]
    )
    flow.ties.fix([driven[0]], f"the time of {describe(node)}")
    flow.layers.append(Layer(node, source, weight, bias, 2, 2, 1))
    # PyTorch's recurrent layers have one `hidden_size` for all their passes.
    flow.balanced.setdefault((node.graph, node.meta["stack"]), []).append(units)
    return [[driven[0], *state], *[state] * KINDS[kind]]


def embedding(flow: Flow, node: Node) -> Axes:
    (entries, width), indices = flow.inputs(node)[:2]
    flow.ties.fix([entries, *indices], f"indexed by {describe(node)}")
    return [*indices, width]


def _split_into_groups(flow: Flow, node: Node, count: int, flat: Ids, members: Ids) -> Ids:
    groups = flow.ties.new(count)
    flow.ties.grid(flat, [groups, members], f"grouped by {describe(node)}")
    flow.sized.append((node, [groups]))
    return groups


def per_channel(flow: Flow, node: Node) -> Axes:
    x, *others = flow.inputs(node)
    if len(x) < 2:
        raise NoRule
    flow.broadcast([[x[1]], *filter(None, others)], (len(x[1]),))
    return flow.mix(node, [0, *range(2, len(x))])


def group_norm(flow: Flow, node: Node) -> Axes:
    channels, groups = flow.inputs(node)[0][1], arguments(node)[1]
    members = flow.ties.new(len(channels) // groups)
    flow.ties.fix([members], f"normalised together by {describe(node)}")
    _split_into_groups(flow, node, groups, channels, members)
    return per_channel(flow, node)


def feature_norm(flow: Flow, node: Node) -> Axes:
    """A layer or RMS norm. No gate could stand for how a cut shifts its statistics."""
    (x, *others), sizes = flow.inputs(node), arguments(node)[1]
    flow.broadcast([x[-len(sizes) :], *filter(None, others)], tuple(sizes))
    return flow.mix(node, range(-len(sizes), 0), "normalised together by")


def spatial(flow: Flow, node: Node) -> Axes:
    """A pool or an interpolation, whose name says how many axes it has."""
    return flow.mix(node, range(-int(op_name(node).removesuffix("_aa")[-2]), 0))


def along_axes(flow: Flow, node: Node) -> Axes:
    if argument(node, "other") is not None:  # the pointwise forms of max and min
        return elementwise(flow, node)
    axes: Any = pytree.tree_leaves([argument(node, "dim"), argument(node, "dims")])
    if not (axes := [axis for axis in axes if axis is not None]):
        raise NoRule
    # The mean of squares that a hand-written norm divides by.
    squares = op_name(node) == "mean" and op_name(node.args[0]) in ("pow", "square")
    return flow.mix(node, axes, "normalised together by" if squares else "mixed by")


def attention(flow: Flow, node: Node) -> Axes:
    query, key, value, *masks = (axes for axes in flow.inputs(node) if axes)
    flow.ties.fix(
        [ids for axes in (query, key, value, *masks) for ids in axes[-2:]],
        f"inside {describe(node)}",
    )
    leading = [axes[:-2] for axes in (query, key, value, *masks)]
    if node.kwargs.get("enable_gqa"):  # a key's head goes with all the queries that share it
        for axes in leading[1:3]:
            axes[-1] = axes[-1].repeat(len(query[-3]) // len(axes[-1]))
    return [*flow.broadcast(leading, shape(node)[:-2]), query[-2], value[-1]]


def gated_linear_unit(flow: Flow, node: Node) -> Axes:
    result, axis = list(flow.inputs(node)[0]), arguments(node)[1]
    result[axis], gates = result[axis].reshape(2, -1)
    flow.ties.tie(result[axis], gates)
    return result
