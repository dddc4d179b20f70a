"""The one table of operators, which serves coupling, cost, surgery and curvature."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from bayesnas.graph.nodes import op_name
from bayesnas.operators import samples
from bayesnas.operators.channels import computing, moving
from bayesnas.operators.channels.flow import ChannelRule
from bayesnas.operators.curvature import attention, layers, norms, pointwise, recurrent, reductions
from bayesnas.operators.curvature.base import Rule


class Declined(NamedTuple):
    """In place of a rule. `why` completes "this operator ...", for messages."""

    why: str


@dataclass(frozen=True)
class Operator:
    """Without `channels`, all that it touches stays whole. Without `curvature`, the estimators that
    replay a graph refuse it.

    follow: where the samples of a batch lie in its result.
    multiplies: whether it has multiply-accumulates, which scale with its result's axes.
    """

    channels: ChannelRule | Declined
    curvature: Rule | Declined
    follow: samples.Follow = samples.aligned
    multiplies: bool = False
    reads_values: bool = True  # or only its operand's shape and type


MOVES = Rule()  # the Jacobian holds only 0 and 1, so autograd's own backward step is the rule
_POINTWISE = Operator(computing.elementwise, pointwise.POINTWISE)
_UNKNOWN = Operator(Declined(""), Declined(""), samples.unknown, multiplies=True)
_BY_POSITION = Declined("picks values by their position")
_NEW = Declined("makes a tensor from nothing")
_RANDOM = Declined("draws random numbers")
_SPLIT = Declined("is a step of the curvature's own")

_FAMILIES: dict[str, Operator] = {
    # Layers and products.
    "linear": Operator(computing.linear, layers.LINEAR, samples.first_operand, multiplies=True),
    "conv1d conv2d": Operator(
        computing.convolution, layers.CONV, samples.one_image_a_sample, multiplies=True
    ),
    "conv3d conv_transpose1d conv_transpose2d conv_transpose3d": Operator(
        computing.convolution, layers.OTHER_CONV, samples.first_operand, multiplies=True
    ),
    "matmul mm bmm": Operator(
        computing.matrix_product, layers.MATRIX_PRODUCT, samples.rows_of_product, multiplies=True
    ),
    "addmm": Operator(
        computing.biased_product, layers.BIASED_PRODUCT, samples.rows_of_product, multiplies=True
    ),
    "einsum": Operator(computing.einsum, layers.EINSUM, samples.labelled, multiplies=True),
    "scaled_dot_product_attention": Operator(
        computing.attention, attention.ATTENTION, samples.batch_axes, multiplies=True
    ),
    "embedding": Operator(computing.embedding, MOVES, samples.looked_up),
    # Norms.
    "batch_norm instance_norm": Operator(
        computing.per_channel, norms.CHANNEL_NORM, samples.unless_batch_statistics
    ),
    "group_norm": Operator(computing.group_norm, norms.FEATURE_NORM, samples.first_operand),
    "layer_norm rms_norm": Operator(
        computing.feature_norm, norms.FEATURE_NORM, samples.first_operand
    ),
    # Element by element. Any other operator that PyTorch tags as pointwise needs no entry.
    "add sub": Operator(computing.elementwise, pointwise.SUM_OF_TWO),
    "rsub square where celu elu selu gelu silu mish leaky_relu softplus threshold": _POINTWISE,
    "hardswish hardsigmoid log_sigmoid": _POINTWISE,
    "relu relu6 hardtanh masked_fill expand_as": Operator(computing.elementwise, MOVES),
    "dropout feature_dropout": Operator(computing.elementwise, MOVES),
    "alpha_dropout feature_alpha_dropout bernoulli uniform normal_functional": Operator(
        computing.elementwise, _RANDOM
    ),
    "alias detach clone contiguous to _to_copy type_as": Operator(computing.unchanged, MOVES),
    "copy": Operator(computing.elementwise, reductions.COPY),
    "fill": Operator(Declined("overwrites every value"), reductions.COPY),
    "zero": Operator(computing.elementwise, reductions.ZERO),
    "prelu": Operator(computing.per_channel, pointwise.PRELU, samples.first_operand),
    "glu": Operator(computing.gated_linear_unit, reductions.REDUCTION, samples.across_dims),
    # Along some axes.
    "softmax": Operator(computing.along_axes, attention.SOFTMAX, samples.across_dims),
    "log_softmax": Operator(computing.along_axes, attention.LOG_SOFTMAX, samples.across_dims),
    "mean var std amax amin logsumexp linalg_vector_norm": Operator(
        computing.along_axes, reductions.REDUCTION, samples.across_dims
    ),
    "sum max min": Operator(computing.along_axes, MOVES, samples.across_dims),
    "cumsum": Operator(computing.along_axes, Declined("is a running sum"), samples.across_dims),
    "flip": Operator(computing.along_axes, MOVES),
    # Over space.
    "avg_pool1d avg_pool2d avg_pool3d": Operator(computing.spatial, reductions.AVERAGE_POOL),
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d": Operator(
        computing.spatial, reductions.ADAPTIVE_AVERAGE_POOL
    ),
    "max_pool1d max_pool2d max_pool3d": Operator(computing.spatial, MOVES),
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d": Operator(
        computing.spatial, MOVES
    ),
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": Operator(computing.spatial, MOVES),
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa": Operator(
        computing.spatial, reductions.INTERPOLATION
    ),
    "pixel_shuffle pixel_unshuffle": Operator(moving.pixel_shuffle, MOVES),
    # Views and copies.
    "getitem": Operator(moving.item, MOVES),
    "reshape reshape_as flatten unflatten squeeze unsqueeze": Operator(
        moving.reshape, MOVES, samples.reshaped
    ),
    "permute transpose t movedim swapaxes mT numpy_T": Operator(
        moving.permute, MOVES, samples.viewed
    ),
    "expand": Operator(moving.expand, MOVES),
    "repeat": Operator(moving.repeat, MOVES),
    "repeat_interleave": Operator(moving.repeat_interleave, MOVES),
    "cat concat concatenate": Operator(moving.concatenate, reductions.CONCATENATION),
    "stack": Operator(moving.concatenate, MOVES, samples.stacked),
    "split split_with_sizes chunk tensor_split": Operator(moving.split, MOVES),
    "slice narrow": Operator(moving.slice_axis, MOVES),
    "select": Operator(moving.select, MOVES, samples.viewed),
    "unbind": Operator(moving.unbind, MOVES, samples.viewed),
    "index_select": Operator(moving.index_select, MOVES),
    "index": Operator(moving.look_up, MOVES, samples.indexed),
    "roll": Operator(moving.roll, MOVES),
    "pad constant_pad_nd": Operator(moving.pad, MOVES),
    "overwritten": Operator(moving.overwrite, MOVES, samples.written_into),
    "gather channel_shuffle slice_scatter": Operator(_BY_POSITION, MOVES),
    "unfold": Operator(_BY_POSITION, MOVES, samples.viewed),
    "select_scatter": Operator(_BY_POSITION, MOVES, samples.unknown),
    # New tensors.
    "zeros ones full empty rand randn new_zeros new_ones new_full new_empty": Operator(
        moving.made, _NEW, reads_values=False
    ),
    "zeros_like ones_like full_like empty_like rand_like randn_like": Operator(
        computing.unchanged, _NEW, reads_values=False
    ),
    # The passes that a recurrent layer is split into.
    "recur": Operator(
        computing.recurrence,
        Declined("is measured by through_time"),
        samples.first_in_time,
        multiplies=True,
    ),
    "all_states": Operator(_SPLIT, recurrent.ALL_STATES),
    "state_part": Operator(_SPLIT, MOVES),
    "through_time": Operator(_SPLIT, recurrent.THROUGH_TIME),
}

OPERATORS = {name: entry for names, entry in _FAMILIES.items() for name in names.split()}


def operator_of(node: Node) -> Operator:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return OPERATORS.get(op_name(node), _POINTWISE if is_pointwise else _UNKNOWN)
