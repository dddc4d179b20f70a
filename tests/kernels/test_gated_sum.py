import copy
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from bayesnas.kernels.branch import Branch, Step
from bayesnas.kernels.gated_sum import gated_sum
from bayesnas.kernels.pool import pool
from tests.kernels.triton_tools import compile_for_gpus, needs_triton, run_interpreted


class Node(NamedTuple):
    """`branches` holds None for an identity, else each step's (kernel, dilation).

    A kernel of 0 is a norm alone, and of 1 a 1x1 convolution with no depthwise step.
    """

    shape: tuple = (3, 5, 6, 7)
    branches: tuple = (None, ((0, 1),), ((3, 1), (3, 1)), ((5, 2),), ((1, 1),))
    stride: int = 1
    affine: bool = True
    training: bool = True
    per_sample: bool = False
    momentum: float | None = 0.1


def build(node):
    torch.manual_seed(0)
    channels = node.shape[1]
    chains = nn.ModuleList()
    for steps in node.branches:
        chain = nn.ModuleList()
        for index, (kernel, dilation) in enumerate(steps or ()):
            norm = nn.BatchNorm2d(channels, affine=node.affine, momentum=node.momentum)
            for values in [norm.running_mean, norm.running_var, *norm.parameters()]:
                nn.init.uniform_(values, 0.5, 1.5)
            step = nn.ModuleDict({"norm": norm})
            if kernel:
                step["pointwise"] = nn.Conv2d(channels, channels, 1, bias=False)
            if kernel > 1:
                geometry = 1 if index else node.stride, dilation * (kernel // 2), dilation, channels
                step["depthwise"] = nn.Conv2d(channels, channels, kernel, *geometry, bias=False)
            chain.append(step)
        chains.append(chain)
    gates = torch.randn(node.shape[0] if node.per_sample else 1, len(chains))
    return chains.train(node.training), torch.randn(node.shape) + 0.5, gates


def inputs_of(node, x):
    small = x[:, :, :: node.stride, :: node.stride]
    return [x if steps and steps[0][0] > 1 else small for steps in node.branches]


def fused(node, chains, x, gates):
    pairs = zip(inputs_of(node, x), chains, strict=True)
    return gated_sum(
        [Branch(x, tuple(Step(**step) for step in chain)) for x, chain in pairs], gates
    )


def oracle(node, chains, x, gates):
    total = 0
    for y, chain, gate in zip(inputs_of(node, x), chains, gates.T, strict=True):
        for step in chain:
            if "pointwise" in step:
                y = step.pointwise(step.depthwise(y.relu()) if "depthwise" in step else y.relu())
            y = step.norm(y)
        total = total + gate.view(-1, 1, 1, 1) * y
    return total


def results(function, node, chains, x, gates):
    leaves = [x.requires_grad_(), gates.requires_grad_(), *chains.parameters()]
    out = function(node, chains, x, gates)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream), *chains.buffers()]


def check(node, dtype=torch.float32, tolerance=2e-4):
    chains, x, gates = build(node)
    x = x.to(dtype)
    expected = results(oracle, node, copy.deepcopy(chains).double(), x.double(), gates.double())
    for actual, wanted in zip(results(fused, node, chains, x, gates), expected, strict=True):
        scale = max(1.0, wanted.abs().max().item())
        assert_close(actual.to(wanted.dtype), wanted, rtol=0, atol=tolerance * scale)


CONVS = st.lists(
    st.sampled_from([(1, 1), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1)]), min_size=1, max_size=2
)
NODES = st.builds(
    Node,
    shape=st.tuples(
        st.integers(3, 5), st.sampled_from([2, 7, 16, 36]), st.integers(3, 17), st.integers(3, 17)
    ),
    branches=st.lists(st.none() | st.just([(0, 1)]) | CONVS, min_size=1, max_size=4),
    stride=st.integers(1, 2),
    affine=st.booleans(),
    training=st.booleans(),
    per_sample=st.booleans(),
    momentum=st.sampled_from([0.1, None]),
)


@given(NODES)
def test_cpu_kernels_match_float64(node):
    check(node)


@pytest.mark.parametrize("threads", [1, 3])
def test_any_thread_count_is_right_and_left_alone(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(Node(shape=(4, 16, 8, 8)))
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


def test_one_pixel_and_one_sample_work_in_eval_mode():
    check(Node(shape=(1, 3, 1, 1), training=False))


def test_a_large_mean_does_not_cancel_the_variance():
    x = 1000 + torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    out = gated_sum([Branch(x, (Step(nn.BatchNorm2d(3)),))])
    assert_close(out.var((0, 2, 3), correction=0), torch.ones(3), rtol=0, atol=1e-3)


def test_a_nan_is_not_swallowed():
    chains, x, gates = build(node := Node(branches=(((3, 1),),), training=False))
    x[0, 0, 2, 2] = torch.nan
    assert fused(node, chains, x, gates)[0].isnan().any()
    assert pool(x, "max", 1).isnan().sum() == 9


def test_shapes_that_do_not_fit_are_refused():
    x = torch.zeros(2, 4, 3, 3)
    conv = Step(nn.BatchNorm2d(4), nn.Conv2d(5, 4, 1, bias=False))
    for branches, gates in [
        ([Branch(x), Branch(x[:, :, :1])], None),
        ([Branch(x, (Step(nn.BatchNorm2d(1)),))], None),
        ([Branch(x, (conv,))], None),
        ([Branch(x)], torch.ones(1, 2)),
    ]:
        with pytest.raises(ValueError, match=r"shape|channels"):
            gated_sum(branches, gates)


@given(st.sampled_from([1, 5, 16, 20]), st.integers(1, 9), st.integers(1, 9), st.integers(1, 2))
def test_max_pool_matches_pytorch_ties_included(channels, height, width, stride):
    torch.manual_seed(0)
    x = torch.randint(-3, 1, (2, channels, height, width)).float().requires_grad_()
    actual, wanted = pool(x, "max", stride), functional.max_pool2d(x.double(), 3, stride, 1)
    upstream = torch.randn_like(actual)
    assert_close(actual, wanted.float())
    assert_close(*(torch.autograd.grad(y, x, upstream.to(y.dtype)) for y in (actual, wanted)))


NORMS = (None, *[((0, 1),)] * 9)
TRITON_CASES = [
    (Node(stride=2), torch.float32, 2e-4),
    (Node(training=False, per_sample=True, affine=False), torch.float32, 2e-4),
    (Node(shape=(2, 70, 7, 5), branches=NORMS, per_sample=True), torch.float32, 2e-4),
    (Node(shape=(3, 2, 1, 1), branches=NORMS[:2]), torch.float32, 2e-4),
    (Node(branches=NORMS), torch.bfloat16, 5e-2),
]


@needs_triton
@pytest.mark.parametrize(("node", "dtype", "tolerance"), TRITON_CASES)
def test_triton_kernels_match_float64_in_the_interpreter(node, dtype, tolerance):
    run_interpreted(check, node, dtype, tolerance)


def launch(shape, dtype):
    chains, x, gates = build(node := Node(shape=shape, branches=NORMS))
    results(fused, node, chains, x.to(dtype), gates)


@needs_triton
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 36, 1, 1), torch.float32), ((2, 16, 32, 32), torch.bfloat16)]
)
def test_triton_kernels_compile(shape, dtype):
    launches = compile_for_gpus(launch, shape, dtype)
    kernels = {f"{name}_kernel" for name in ("moments", "weighted_sum", "dots", "term_grads")}
    assert {(x.kernel, x.capability) for x in launches} == {
        (k, sm) for k in kernels for sm in (80, 90)
    }
