"""Coupling rules of the operators that compute: layers, norms, pooling and attention."""

from typing import Any

import numpy as np
from torch.fx import Node
from torch.utils import _pytree as pytree

from bayesnas.graph.cells import KINDS, recur
from bayesnas.graph.flow import Axes, Flow, Layer, NoRule, Recurrence, rule
from bayesnas.graph.nodes import (
    CONVOLUTIONS,
    DROPOUTS,
    LAYERS,
    TRANSPOSED_CONVOLUTIONS,
    arguments,
    describe,
    is_state,
    op_name,
    shape,
)
from bayesnas.graph.samples import sample_layout
from bayesnas.graph.ties import Ids

# Those that PyTorch tags as pointwise need no entry.
_ELEMENTWISE = """alias clone contiguous detach to _to_copy celu elu gelu hardsigmoid hardswish
    hardtanh leaky_relu log_sigmoid mish relu6 selu silu softplus threshold square where
    masked_fill rsub zeros_like ones_like full_like expand_as""".split()  # noqa: SIM905
_POOLS = ("avg_pool", "max_pool", "adaptive_avg_pool")
_UPSAMPLES = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d")


@rule(*_ELEMENTWISE, *DROPOUTS)
def elementwise(flow: Flow, node: Node) -> Axes:
    operands = [flow.axes[source] for source in node.all_input_nodes]
    return flow.broadcast([axes for axes in operands if axes], shape(node))


@rule("type_as")
def unchanged(flow: Flow, node: Node) -> Axes:
    return flow.inputs(node)[0]


@rule("linear")
def linear(flow: Flow, node: Node) -> Axes:
    x, weight, bias = flow.inputs(node)
    if len(weight) != 2:
        raise NoRule
    flow.ties.tie(x[-1], weight[1])
    _add_layer(flow, Layer(node, len(x) - 1, 1), weight[0], bias)
    return [*x[:-1], weight[0]]


@rule(*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)
def convolution(flow: Flow, node: Node) -> Axes:
    x, weight, bias, *_ = flow.inputs(node)
    groups, transposed = arguments(node)[6], op_name(node) in TRANSPOSED_CONVOLUTIONS
    if len(x) != len(weight) or (transposed and groups > 1):
        raise NoRule
    filters, columns = weight[1::-1] if transposed else weight[:2]
    if groups == 1:
        flow.ties.tie(x[1], columns)
    else:
        group_ids = _split_into_groups(flow, node, 6, x[1], columns)
        members = flow.ties.new(len(filters) // groups)
        flow.ties.grid(filters, [group_ids, members], f"grouped by {describe(node)}")
    flow.ties.fix(weight[2:], "a kernel's extent")
    _add_layer(flow, Layer(node, 1, 0 if transposed else 1), filters, bias)
    return [x[0], filters, *flow.mix(node, range(2, len(x)))[2:]]


def recurrence(flow: Flow, node: Node) -> list[Axes]:
    """A unit owns a column of the recurrent weight, and a row for each part of its cell."""
    driven, (rows, units), bias, *_ = flow.inputs(node)
    source, _, _, first, kind = arguments(node)
    for owned in rows, driven[2]:
        flow.ties.tie(owned, np.tile(units, len(rows) // len(units)))
    state = flow.broadcast(
        [[driven[1], units], *(flow.axes[part] for part in first or ())], shape(node)[1]
    )
    flow.ties.fix([driven[0]], f"the time of {describe(node)}")
    if not has_samples_apart_from(source, 0):
        flow.ties.fix([units], f"{describe(node)} does not act sample by sample")
    _add_layer(flow, Recurrence(node, 2, 1), rows, bias)
    return [[driven[0], *state], *[state] * KINDS[kind]]


def _add_layer(flow: Flow, layer: Layer, filters: Ids, bias: Axes | None) -> None:
    if bias:
        flow.broadcast([[filters], bias], (len(filters),))
    flow.layers.append(layer)
    # Gates fold into the weight, so it must be stored, and mean the same to all who read it.
    uses = {(op_name(user), user.args.index(layer.weight)) for user in _readers(layer.weight)}
    only_a_weight = len(layer.weight.users) == len(_readers(layer.weight)) and len(uses) == 1
    if not (is_state(layer.weight) and only_a_weight):
        flow.ties.fix([flow.columns(layer)], f"{layer.name} computes or shares its weight")
    elif not has_samples_apart_from(layer.source, layer.data_axis):
        flow.ties.fix([flow.columns(layer)], f"{layer.name} does not act sample by sample")


def _readers(weight: Node) -> list[Node]:
    return [user for user in weight.users if op_name(user) in LAYERS or user.target is recur]


def has_samples_apart_from(node: Node, axis: int) -> bool:
    layout = sample_layout(node)
    return layout is not None and layout.axis != axis


def _split_into_groups(flow: Flow, node: Node, argument: int, flat: Ids, members: Ids) -> Ids:
    groups = flow.ties.new(arguments(node)[argument])
    flow.ties.grid(flat, [groups, members], f"grouped by {describe(node)}")
    flow.resizers[node] = lambda copy, count: copy.update_arg(argument, count(groups))
    return groups


@rule("batch_norm", "instance_norm", "prelu")
def per_channel(flow: Flow, node: Node) -> Axes:
    x, *others = flow.inputs(node)
    flow.broadcast([[x[1]], *filter(None, others)], (len(x[1]),))
    return flow.mix(node, [0, *range(2, len(x))])


@rule("group_norm")
def group_norm(flow: Flow, node: Node) -> Axes:
    channels = flow.inputs(node)[0][1]
    members = flow.ties.new(len(channels) // arguments(node)[1])
    flow.ties.fix([members], f"normalised together by {describe(node)}")
    _split_into_groups(flow, node, 1, channels, members)
    return per_channel(flow, node)


@rule("layer_norm", "rms_norm")
def layer_norm(flow: Flow, node: Node) -> Axes:
    x, *others = flow.inputs(node)
    source, sizes = arguments(node)[:2]
    flow.broadcast([x[-len(sizes) :], *filter(None, others)], tuple(sizes))
    cuttable = flow.cut_layer_norms and op_name(node) == "layer_norm" and len(sizes) == 1
    if not (cuttable and has_samples_apart_from(source, len(x) - 1)):
        return flow.mix(node, range(-len(sizes), 0), "normalised together by")
    flow.layer_norms.append(node)
    flow.resizers[node] = lambda copy, count: copy.update_arg(1, [count(x[-1])])
    return x


@rule(*(f"{pool}{rank}d" for pool in _POOLS for rank in (1, 2, 3)))
@rule(*(f"upsample_{kind}" for kind in _UPSAMPLES))
def spatial(flow: Flow, node: Node) -> Axes:
    return flow.mix(node, range(-int(op_name(node)[-2]), 0))


@rule("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def pool_with_indices(flow: Flow, node: Node) -> list[Axes]:
    x, rank = flow.inputs(node)[0], int(op_name(node)[-2])
    pooled = flow.fresh(shape(node)[0][-rank:])
    flow.ties.fix([*x[-rank:], *pooled], f"mixed by {describe(node)}")
    return [[*x[:-rank], *pooled]] * 2


@rule("mean", "sum", "amax", "amin", "softmax", "log_softmax", "cumsum", "flip")
def along_axes(flow: Flow, node: Node) -> Axes:
    axes: Any = pytree.tree_leaves(arguments(node)[1:2])
    if not axes or not all(isinstance(axis, int) for axis in axes):
        raise NoRule
    return flow.mix(node, axes)


@rule("matmul", "bmm", "mm")
def matrix_product(flow: Flow, node: Node) -> Axes:
    left, right = flow.inputs(node)
    if min(len(left), len(right)) < 2:
        raise NoRule
    flow.ties.fix([left[-1], right[-2]], f"summed over by {describe(node)}")
    return [*flow.broadcast([left[:-2], right[:-2]], shape(node)[:-2]), left[-2], right[-1]]


@rule("scaled_dot_product_attention")
def attention(flow: Flow, node: Node) -> Axes:
    operands = [axes for axes in flow.inputs(node) if axes]
    heads = flow.broadcast([axes[:-2] for axes in operands], shape(node)[:-2])
    flow.ties.fix([ids for axes in operands for ids in axes[-2:]], f"inside {describe(node)}")
    return [*heads, operands[0][-2], operands[2][-1]]


@rule("glu")
def gated_linear_unit(flow: Flow, node: Node) -> Axes:
    result, axis = list(flow.inputs(node)[0]), arguments(node)[1]
    result[axis], gates = result[axis].reshape(2, -1)
    flow.ties.tie(result[axis], gates)
    return result
