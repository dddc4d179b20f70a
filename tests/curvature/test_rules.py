"""Each rule of `diagonal` against the squared Jacobian."""

from collections.abc import Callable
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor
from torch.autograd.functional import jacobian
from torch.nn import functional as F

from bayesnas.curvature.diagonal import DiagonalWalk
from bayesnas.curvature.rules import RULES
from bayesnas.curvature.stream import Estimator
from bayesnas.curvature.tape import Tape
from bayesnas.graph.nodes import op_name
from bayesnas.operators.curvature.attention import ATTENTION
from bayesnas.operators.curvature.base import Call
from bayesnas.task import Batch, Task
from bayesnas.task.likelihoods import Gaussian
from tests.curvature.networks import Net, randomised

aten = torch.ops.aten
IMAGE, SIGNAL, MATRIX = (2, 4, 4, 5), (2, 4, 7), (2, 6)
VOLUME = (2, 1, 3, 4, 3)
INDEX = torch.tensor([2, 0, 2])
MEAN, VARIANCE = torch.arange(4.0).double(), torch.arange(1.0, 5.0).double()


def unary(names: str, *args: object, shape: tuple[int, ...] = SIGNAL) -> list[tuple]:
    return [
        (name, lambda x, name=name: getattr(aten, name)(x, *args), shape) for name in names.split()
    ]


def binary(names: str, *shapes: tuple[int, ...]) -> list[tuple]:
    return [(name, getattr(aten, name), *shapes) for name in names.split()]


def overwrite_a_column(x: Tensor, column: Tensor) -> Tensor:
    x = x.clone()
    x[:, 1] = column
    return x


# The operator, a function that applies it once, and the shapes of the function's operands.
CASES = [
    ("linear", F.linear, SIGNAL, (3, 7), (3,)),
    ("linear", lambda x, w: F.linear(x.relu(), w), MATRIX, (3, 6)),
    ("conv1d", lambda x, w, b: F.conv1d(x, w, b, 2, 1, 2, 2), SIGNAL, (4, 2, 3), (4,)),
    ("conv1d", lambda x, w: F.conv1d(x.relu(), w, padding="same"), SIGNAL, (3, 4, 2)),
    ("conv2d", lambda x, w, b: F.conv2d(x, w, b, (2, 1), 1, (1, 2), 4), IMAGE, (4, 1, 3, 2), (4,)),
    ("conv2d", lambda x, w: F.conv2d(x.relu(), w, padding="same"), IMAGE, (2, 4, 2, 4)),
    ("conv2d", lambda x, w: F.conv2d(x, w, padding="valid"), SIGNAL, (2, 2, 2, 2)),
    ("conv3d", F.conv3d, (2, 2, 3, 3, 3), (2, 2, 2, 2, 2), (2,)),
    ("conv_transpose1d", F.conv_transpose1d, SIGNAL, (4, 2, 3), (2,)),
    ("conv_transpose2d", lambda x, w: F.conv_transpose2d(x, w, stride=2), IMAGE, (4, 1, 2, 2)),
    ("conv_transpose3d", F.conv_transpose3d, VOLUME, (1, 2, 2, 1, 2), (2,)),
    ("addmm", torch.addmm, (3,), MATRIX, (6, 3)),
    ("addmm", lambda b, x, w: torch.addmm(b, x, w, beta=2, alpha=-3), (2, 1), MATRIX, (6, 3)),
    ("einsum", partial(torch.einsum, "bci,bcj->bij"), SIGNAL, (2, 4, 3)),
    ("einsum", partial(torch.einsum, "...i,ji"), SIGNAL, (3, 7)),
    ("einsum", partial(torch.einsum, "bci,cj->bc"), SIGNAL, (4, 3)),
    ("einsum", partial(torch.einsum, "bci,bci->bc"), SIGNAL, (2, 4, 1)),
    ("einsum", partial(torch.einsum, "bi,ijk,bj->bk"), MATRIX, (6, 3, 2), (2, 3)),
    ("einsum", partial(torch.einsum, "bi,jj->bi"), MATRIX, (3, 3)),
    ("einsum", partial(torch.einsum, "bii->bi"), (2, 3, 3)),
    *binary("matmul bmm", SIGNAL, (2, 7, 3)),
    *binary("matmul mm", MATRIX, (6, 3)),
    ("batch_norm", lambda x, w, b: F.batch_norm(x, MEAN, VARIANCE, w, b), IMAGE, (4,), (4,)),
    ("batch_norm", lambda x: F.batch_norm(x, None, None, training=True), SIGNAL),
    ("instance_norm", lambda x, w, b: F.instance_norm(x, weight=w, bias=b), SIGNAL, (4,), (4,)),
    ("layer_norm", lambda x, w, b: F.layer_norm(x, (4, 7), w, b), SIGNAL, (4, 7), (4, 7)),
    ("group_norm", lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
    ("rms_norm", lambda x, w: F.rms_norm(x, (7,), w), SIGNAL, (7,)),
    *unary("softmax log_softmax glu", 1),
    ("add", lambda x, y: torch.add(x, y, alpha=3), SIGNAL, (4, 1)),
    *binary("add sub mul div rsub maximum minimum max min", SIGNAL, (4, 1)),
    *binary("addcmul lerp", SIGNAL, (4, 1), (7,)),
    ("where", lambda x, y: torch.where(x > y, x, y), SIGNAL, (7,)),
    ("prelu", F.prelu, SIGNAL, (4,)),
    *unary("mul pow rsub", 3),
    *unary("clamp clamp_min clamp_max", 0.1),
    *[
        (name, lambda x, name=name: getattr(aten, name)(x.abs()), MATRIX)
        for name in ("sqrt", "rsqrt", "log")
    ],
    *unary("neg square reciprocal exp abs sin cos erf sigmoid tanh gelu silu mish elu selu celu"),
    *unary("threshold", 0.1, 2),
    *unary("leaky_relu softplus hardswish hardsigmoid log_sigmoid relu relu6 hardtanh"),
    ("avg_pool1d", lambda x: F.avg_pool1d(x, 3, 2, 1, count_include_pad=False), SIGNAL),
    ("avg_pool1d", lambda x: F.avg_pool1d(x, 2), SIGNAL),
    ("avg_pool2d", lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), IMAGE),
    ("avg_pool2d", lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGE),
    ("avg_pool2d", lambda x: F.avg_pool2d(x, 2, divisor_override=3), IMAGE),
    *unary("adaptive_avg_pool1d adaptive_max_pool1d max_pool1d", [3]),
    *unary("adaptive_avg_pool2d adaptive_max_pool2d max_pool2d", [3, 3], shape=IMAGE),
    ("avg_pool3d", lambda x: F.avg_pool3d(x, 3, 2, 1, count_include_pad=False), VOLUME),
    *unary("adaptive_avg_pool3d adaptive_max_pool3d max_pool3d", [2, 3, 2], shape=VOLUME),
    *unary("mean sum var std amax amin logsumexp", [1, -1], shape=IMAGE),
    *unary("max min", 1),
    *unary("linalg_vector_norm", 2, [2]),
    *[
        (name, lambda x, y, name=name: getattr(torch, name)([x, y, x], 1), MATRIX, MATRIX)
        for name in ("cat", "concat", "concatenate", "stack")
    ],
    ("masked_fill", lambda x: x.masked_fill(x > 0, 2), MATRIX),
    ("dropout", lambda x: torch.dropout_(x.clone(), 0.5, False), SIGNAL),
    ("feature_dropout", lambda x: torch.feature_dropout_(x.clone(), 0.5, False), SIGNAL),
    *unary("upsample_nearest1d", [9]),
    *unary("upsample_nearest2d", [5, 7], shape=IMAGE),
    *unary("upsample_nearest3d", [4, 5, 2], shape=VOLUME),
    *unary("upsample_trilinear3d", [4, 5, 2], False, shape=VOLUME),
    *unary("upsample_linear1d", [10], True),
    *unary("upsample_bilinear2d upsample_bicubic2d", [7, 3], False, shape=(2, 1, 4, 5)),
    *unary("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", [3, 7], False, shape=(2, 1, 4, 5)),
    *unary("pixel_shuffle pixel_unshuffle channel_shuffle", 2, shape=(2, 4, 2, 2)),
    *unary("alias clone squeeze mT"),
    ("detach", lambda x: x * x.detach(), MATRIX),
    ("numpy_T", lambda x: x.T, MATRIX),
    ("contiguous", lambda x: x.mT.contiguous(), SIGNAL),
    *unary("to", torch.float64, False, True),
    *unary("_to_copy"),
    ("type_as", lambda x: x.float().type_as(MEAN), MATRIX),
    ("copy", lambda x, y: x.clone().copy_(y), MATRIX, (6,)),
    ("fill", lambda x, y: x + x.clone().fill_(y) + x.clone().fill_(0.1), MATRIX, ()),
    ("zero", lambda x: x + x.clone().zero_(), MATRIX),
    ("overwritten", overwrite_a_column, MATRIX, (2,)),
    ("slice_scatter", lambda x, y: x.slice_scatter(y, 1, 2, 5), MATRIX, (2, 3)),
    ("select_scatter", lambda x, y: x.select_scatter(y, 1, 2), MATRIX, (2,)),
    *unary("slice narrow unfold", 2, 2, 4),
    *unary("split chunk tensor_split", 2, 1),
    *unary("split_with_sizes", [1, 3], 1),
    ("getitem", lambda x: x.chunk(2, 1)[1], MATRIX),
    *unary("index_select", 1, INDEX),
    *unary("gather", 1, INDEX.expand(2, 3), shape=MATRIX),
    *unary("index", [None, INDEX]),
    ("embedding", lambda x: F.embedding(INDEX[:2], x), (3, 2)),
    *unary("pad", [2, 1], "reflect"),
    *unary("constant_pad_nd", [2, -1]),
    *unary("roll", [2], [1]),
    *unary("flip", [1]),
    *unary("repeat", [1, 2, 1]),
    ("repeat_interleave", lambda x: x.repeat_interleave(2, 1), SIGNAL),
    *unary("expand", [2, 3], shape=(2, 1)),
    ("expand_as", lambda x: x.expand_as(MEAN.expand(2, 4)), (2, 1)),
    *unary("reshape", [2, -1]),
    ("reshape_as", lambda x: x.reshape_as(MEAN.expand(2, 7, 4)), SIGNAL),
    *unary("flatten unsqueeze unbind", 1),
    *unary("unflatten", 1, [2, 2]),
    *unary("permute", [0, 2, 1]),
    *unary("transpose movedim swapaxes select", 1, 2),
    ("t", lambda x: x.t().t(), MATRIX),
]


class Seeded(Gaussian):
    """An output Hessian whose entries all differ, so that no rule can mix them up unseen."""

    def diagonal(self, outputs: Tensor) -> Tensor:
        return torch.arange(1.0, outputs.numel() + 1).to(outputs).view(outputs.shape)


def squared_jacobian(function: Callable, operands: tuple[Tensor, ...], h: Tensor) -> list[Tensor]:
    blocks = jacobian(function, operands, vectorize=True)
    return [torch.tensordot(h, block.square(), h.ndim) for block in blocks]


def check_rule(name: str, function: Callable, *shapes: tuple[int, ...]) -> None:
    def first_result(*operands: Tensor) -> Tensor:
        result = function(*operands)
        return result if isinstance(result, Tensor) else result[0]

    parts = {f"operand{index}": shape for index, shape in enumerate(shapes)}
    model, _ = randomised(Net(lambda m, _: first_result(*m.parameters()), **parts))
    operands = dict(model.named_parameters())
    inputs = torch.zeros(2)
    hessian, batch = Seeded(), Batch.of(inputs)
    task = Task(likelihood=hessian, pick=lambda outputs, _: outputs, labelled=False)
    tape = Tape(model, task, batch, operands)
    assert name in map(op_name, tape.calls)

    totals = {name: torch.zeros_like(operand) for name, operand in operands.items()}
    DiagonalWalk(tape, Estimator("diagonal", task, None)).add(batch, totals)
    h = hessian.diagonal(model(inputs))
    expected = squared_jacobian(first_result, tuple(operands.values()), h)
    torch.testing.assert_close(list(totals.values()), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_rule_is_the_squared_jacobian(case):
    check_rule(*case)


def test_every_operator_has_a_case():
    """Attention has its own test below, and the steps of a recurrent layer have test_recurrent."""
    elsewhere = {"scaled_dot_product_attention", "all_states", "state_part", "through_time"}
    assert set(RULES) - {case[0] for case in CASES} == elsewhere


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(*[st.integers(1, 3)] * 3, st.integers(0, 1), st.booleans(), st.booleans())
def test_any_pool_and_conv(size, stride, dilation, padding, ceil_mode, count_padding):
    pool = (size + 1, stride, padding, ceil_mode, count_padding)
    check_rule("avg_pool2d", lambda x: F.avg_pool2d(x, *pool), (2, 1, 5, 6))
    conv = (None, stride, padding, dilation, 2)
    check_rule("conv1d", lambda x, w: F.conv1d(x, w, *conv), SIGNAL, (2, 2, size))


@pytest.mark.parametrize("variant", ["bias", "causal", "grouped queries"])
def test_attention_is_its_three_steps(variant):
    random = torch.Generator().manual_seed(0)
    query, key, value, bias, h = torch.rand(5, 1, 4, 3, 3, generator=random, dtype=torch.float64)
    repeats = 2 if variant == "grouped queries" else 1
    key, value, bias = key[:, ::repeats], value[:, ::repeats], bias[0, 0]
    causal = variant == "causal"
    if causal:
        bias = torch.full_like(bias, -torch.inf).triu(1)

    def scores(query: Tensor, key: Tensor, bias: Tensor) -> Tensor:
        return query @ key.repeat_interleave(repeats, 1).mT / 3**0.5 + bias

    def mix(p: Tensor, value: Tensor) -> Tensor:
        return p @ value.repeat_interleave(repeats, 1)

    logits = scores(query, key, bias)
    h_p, h_value = squared_jacobian(mix, (logits.softmax(-1), value), h)
    (h_logits,) = squared_jacobian(lambda x: x.softmax(-1), (logits,), h_p)
    h_query, h_key, h_bias = squared_jacobian(scores, (query, key, bias), h_logits)

    args = (query, key, value, None if causal else bias, 0.0, causal)
    call = Call(F.scaled_dot_product_attention, args, {"enable_gqa": repeats > 1})
    for index, expected in enumerate([h_query, h_key, h_value, h_bias][: 3 if causal else 4]):
        torch.testing.assert_close(ATTENTION.squared(call, h, index), expected)
