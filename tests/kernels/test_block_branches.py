"""The fused training path of a chain of blocks, against the same network in float64."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesnas.graph.cost import count_macs, count_params
from bayesnas.kernels.dispatch import uses_numba
from bayesnas.models.blocks.design import (
    KINDS,
    WITH_HIDDEN,
    BlockArchitecture,
    BlockDesign,
    BranchDesign,
)
from bayesnas.models.blocks.network import BlockNetwork

widths = st.sampled_from([1, 3, 16, 19, 35])


@st.composite
def blocks(draw):
    kind = draw(st.sampled_from(KINDS))
    kernel = 1 if kind == "pool" else draw(st.sampled_from([1, 3, 5]))
    branch = BranchDesign(kind, kernel, draw(widths) if kind in WITH_HIDDEN else 0)
    return BlockDesign((branch,), draw(widths), draw(st.sampled_from([1, 2, 4])))


@st.composite
def architectures(draw):
    shape = draw(widths), *draw(st.lists(st.integers(1, 19), min_size=1, max_size=2))
    return BlockArchitecture(shape, 2, (draw(blocks()), draw(blocks())))


def passes(model, x, input_grad):
    x = x.clone().requires_grad_(input_grad)
    outputs = model(x)
    (outputs * torch.linspace(-1, 2, outputs.numel()).view_as(outputs)).sum().backward()
    grads = [tensor.grad for tensor in (*model.parameters(), *[x] * input_grad)]
    return [outputs.detach()], grads, list(model.buffers())


@settings(max_examples=60, deadline=None, derandomize=True)
@given(architectures(), st.booleans(), st.booleans(), st.booleans())
def test_outputs_gradients_and_statistics_match(design, channels_last, input_grad, frozen_norms):
    torch.manual_seed(0)
    model, x = BlockNetwork(design), torch.randn(12, *design.input_shape)
    for name, norm in model.named_modules():
        if ".norms." in name:
            for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
                tensor.data.uniform_(0.5, 1.5)
            norm.train(not frozen_norms)
    oracle = copy.deepcopy(model).double()
    if channels_last:
        model.to(memory_format=torch.channels_last)
    assert uses_numba(x)
    assert not uses_numba(x.double())

    results = passes(model, x, input_grad), passes(oracle, x.double(), input_grad)
    for found, wanted in zip(*results, strict=True):
        scale = max(float(tensor.abs().max()) for tensor in wanted)
        for ours, theirs in zip(found, wanted, strict=True):
            torch.testing.assert_close(ours.to(theirs), theirs, rtol=0, atol=1e-3 * scale)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(architectures())
def test_a_design_knows_the_size_of_its_network(design):
    model, example = BlockNetwork(design).eval(), torch.zeros(1, *design.input_shape)
    assert design.sizes() == {"params": count_params(model), "macs": count_macs(model, example)}


def test_a_norm_of_another_type_is_refused():
    model = BlockNetwork(BlockArchitecture((2, 8), 2, (BlockDesign((BranchDesign("plain"),), 4),)))
    model.blocks[0][0].norms.double()
    with pytest.raises(ValueError, match="float32 channels"):
        model(torch.randn(4, 2, 8))
