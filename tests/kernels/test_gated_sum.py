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
from bayesnas.models.choice import gating
from bayesnas.models.spaces.base import Graph, every_link
from tests.kernels.triton_tools import compile_for_gpus, needs_triton, run_interpreted
from tools.benchmarks.timing import relative_error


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
        with pytest.raises((ValueError, RuntimeError), match=r"shape|channels"):
            gated_sum(branches, gates)


@given(st.sampled_from([1, 5, 16, 20]), st.integers(1, 9), st.integers(1, 9), st.integers(1, 2))
def test_max_pool_matches_pytorch_ties_included(channels, height, width, stride):
    torch.manual_seed(0)
    x = torch.randint(-3, 1, (2, channels, height, width)).float().requires_grad_()
    actual, wanted = pool(x, "max", stride), functional.max_pool2d(x.double(), 3, stride, 1)
    upstream = torch.randn_like(actual)
    assert_close(actual, wanted.float())
    assert_close(*(torch.autograd.grad(y, x, upstream.to(y.dtype)) for y in (actual, wanted)))


NORMS = (None, *[((0, 1),)] * 17)
CHAINS = (((3, 2),), None, ((3, 1), (1, 1)), ((3, 1), (3, 2), (3, 1)), ((3, 1), (3, 1)))
TRITON_CASES = [
    (Node(shape=(2, 5, 6, 7), stride=2), torch.float32, 2e-4),
    (
        Node((2, 3, 4, 3), CHAINS, training=False, per_sample=True, affine=False),
        torch.float32,
        2e-4,
    ),
    (Node((1, 18, 19, 15), (((3, 1), (3, 1)),), stride=2, momentum=None), torch.float32, 2e-4),
    (Node((1, 2, 12, 11), (((3, 1),),)), torch.float32, 2e-4),
    (Node((2, 3, 1, 1), NORMS, per_sample=True), torch.float32, 2e-3),
    (Node((66, 1, 1, 1), NORMS[1:2], per_sample=True), torch.float32, 2e-4),
    (Node((2, 4, 4, 4), NORMS[:3]), torch.bfloat16, 5e-2),
]


@needs_triton
@pytest.mark.parametrize(("node", "dtype", "tolerance"), TRITON_CASES)
def test_triton_kernels_match_float64_in_the_interpreter(node, dtype, tolerance):
    run_interpreted(check, node, dtype, tolerance)


def check_a_reduction_cell():
    """Its second node reads states of two sizes, through shared pools."""
    torch.manual_seed(0)
    links = every_link(1, 2, ["max_pool_3x3", "dil_conv_3x3", "sep_conv_3x3"])
    options = {"outputs": [2], "most": None, "affine": False}
    cell = Graph("cell", links, 2, **options, stride=lambda source: 1 if source else 2)
    x, gates, found = torch.randn(1, 2, 5, 6), torch.rand(1, len(links)), []
    for dtype in (torch.float32, torch.float64):  # which takes the plain path
        own = copy.deepcopy(cell).to(dtype)
        leaves = [*(t.to(dtype, copy=True).requires_grad_() for t in (x, gates)), *own.parameters()]
        with gating(list(own), leaves[1]):
            out = own(leaves[0])[2].mul_(2)
        found.append([out, *torch.autograd.grad(out.sin().sum(), leaves), *own.buffers()])
    assert_close(*found, rtol=1e-3, atol=1e-3, check_dtype=False)


def check_autocast():
    chains, x, gates = build(node := Node((2, 8, 4, 4), (((3, 1), (3, 1)), ((0, 1),))))
    wanted = results(oracle, node, copy.deepcopy(chains).double(), x.double(), gates.double())
    with torch.autocast("cpu"):
        found = results(fused, node, chains, x.bfloat16(), gates)
    assert found[0].dtype == torch.bfloat16
    assert relative_error(found, wanted) < 0.1


@needs_triton
@pytest.mark.parametrize(
    "check",
    [
        check_a_reduction_cell,
        check_autocast,
        test_a_large_mean_does_not_cancel_the_variance,
        test_a_nan_is_not_swallowed,
        test_shapes_that_do_not_fit_are_refused,
    ],
)
def test_the_same_holds_in_the_interpreter(check):
    run_interpreted(check)


def launch(shape, dtype):
    chains, x, gates = build(node := Node(shape, (None, ((3, 1), (3, 1)))))
    results(fused, node, chains, x.to(dtype), gates)


@needs_triton
def test_triton_kernels_compile_and_load_whole_vectors():
    launches = compile_for_gpus(launch, (2, 24, 4, 4), torch.bfloat16)
    assert len({(x.kernel, x.capability) for x in launches}) == 9 * 2
    for x in launches:
        assert "atom." not in x.ptx
        if x.kernel != "moments_kernel":  # which reads one pixel on its own
            assert "global.b16" not in x.ptx, x.kernel
