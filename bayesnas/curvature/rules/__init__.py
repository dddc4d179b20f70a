"""The table from operator to curvature rule."""

import operator

from torch import Tensor
from torch.fx import Node

from bayesnas.curvature.rules import (
    attention,
    layers,
    norms,
    pointwise,
    recurrent,
    reductions,
    samples,
)
from bayesnas.curvature.rules.base import Call, Rule


def _copy(call: Call) -> Tensor:
    """The functional form of `copy_` has no derivative of its own."""
    target, source = call.args[:2]
    return source.to(target).expand_as(target)


_FAMILIES: list[tuple[Rule, str]] = [
    (layers.LINEAR, "linear"),
    (layers.CONV, "conv1d conv2d"),
    (layers.OTHER_CONV, "conv3d conv_transpose1d conv_transpose2d"),
    (layers.MATRIX_PRODUCT, "matmul mm bmm"),
    (norms.CHANNEL_NORM, "batch_norm instance_norm"),
    (norms.FEATURE_NORM, "layer_norm group_norm rms_norm"),
    (attention.SOFTMAX, "softmax"),
    (attention.LOG_SOFTMAX, "log_softmax"),
    (attention.ATTENTION, "scaled_dot_product_attention"),
    (pointwise.SUM_OF_TWO, "add sub"),
    (pointwise.POINTWISE, "mul div rsub neg pow square sqrt rsqrt reciprocal exp log abs sin cos"),
    (pointwise.POINTWISE, "erf addcmul lerp maximum minimum where clamp clamp_min clamp_max"),
    (pointwise.POINTWISE, "sigmoid tanh gelu silu mish elu selu celu leaky_relu softplus"),
    (pointwise.POINTWISE, "hardswish hardsigmoid log_sigmoid"),
    (pointwise.PRELU, "prelu"),
    (reductions.AVERAGE_POOL, "avg_pool1d avg_pool2d"),
    (reductions.ADAPTIVE_AVERAGE_POOL, "adaptive_avg_pool1d adaptive_avg_pool2d"),
    (reductions.INTERPOLATION, "upsample_linear1d upsample_bilinear2d upsample_bicubic2d"),
    (reductions.INTERPOLATION, "_upsample_bilinear2d_aa _upsample_bicubic2d_aa"),
    (reductions.REDUCTION, "mean var std amax amin logsumexp linalg_vector_norm glu"),
    # The Jacobians of all that follow hold only 0 and 1.
    (reductions.CONCATENATION, "cat concat concatenate"),
    (Rule(), "relu relu6 hardtanh masked_fill dropout feature_dropout"),
    (Rule(), "max_pool1d max_pool2d adaptive_max_pool1d adaptive_max_pool2d"),
    (Rule(), "upsample_nearest1d upsample_nearest2d pixel_shuffle pixel_unshuffle channel_shuffle"),
    (Rule(), "alias detach clone contiguous to _to_copy type_as slice_scatter"),
    (Rule(run=_copy), "copy"),
    (Rule(run=lambda call: call.args[0].new_zeros(call.args[0].shape)), "zero"),
    (Rule(), "slice narrow split split_with_sizes chunk index_select gather"),
    (Rule(), "pad constant_pad_nd roll flip repeat expand expand_as getitem"),
    (Rule(follow=samples.across_dims), "sum max min"),
    (Rule(follow=samples.reshaped), "reshape reshape_as flatten unflatten squeeze unsqueeze"),
    (Rule(follow=samples.viewed), "permute transpose t movedim swapaxes mT select unbind unfold"),
    (Rule(follow=samples.stacked), "stack"),
    (Rule(follow=samples.indexed), "index"),
    (Rule(follow=samples.looked_up), "embedding"),
    (Rule(follow=lambda node, axes: None), "select_scatter"),
]

RULES: dict[str, Rule] = {name: rule for rule, names in _FAMILIES for name in names.split()}


def operator_name(node: Node) -> str:
    """`conv2d` for any overload of `aten.conv2d`. Any other namespace is kept."""
    if node.target is operator.getitem:
        return "getitem"
    return str(getattr(node.target, "overloadpacket", node.target)).removeprefix("aten.")


def rule_for(node: Node) -> Rule | None:
    return RULES.get(operator_name(node)) or recurrent.STEPS.get(node.target)
