from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from bayesnas.compress import Budget, compress
from bayesnas.kernels import long_conv
from bayesnas.kernels.long_conv import long_conv1d
from bayesnas.kernels.substitutes import substitutes_for


@pytest.fixture
def calls():
    with mock.patch.object(long_conv, "long_conv1d", wraps=long_conv1d) as spy:
        yield spy


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 64), st.integers(1, 4), st.integers(0, 40), st.integers(0, 150))
def test_outputs_and_gradients_match_float64(taps, stride, padding, spare):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, max(1, taps - 2 * padding + spare)), torch.randn(4, 3, taps)

    def results(convolve, dtype):
        operands = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (x, weight)]
        outputs = convolve(*operands, stride=stride, padding=padding)
        upstream = torch.arange(outputs.numel()).view(outputs.shape).sin().to(dtype)
        return [t.double() for t in (outputs, *torch.autograd.grad(outputs, operands, upstream))]

    expected = results(torch.conv1d, torch.float64)
    torch.testing.assert_close(results(long_conv1d, torch.float32), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "substituted"),
    [
        ({}, True),
        ({"stride": 2, "padding": 5, "bias": False}, True),
        ({"padding": 3, "padding_mode": "circular"}, True),
        ({"stride": 4}, False),
        ({"kernel_size": 64}, False),
        ({"padding": "same"}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
    ],
)
def test_a_layer_computes_the_same_in_the_context(options, substituted, calls):
    torch.manual_seed(0)
    layer, x = nn.Conv1d(64, 64, **{"kernel_size": 17} | options), torch.randn(4, 64, 90)
    with substitutes_for(layer, autocast=True):
        layer(x)
        assert not calls.called
        with torch.autocast("cpu", torch.bfloat16):
            outputs = layer(x)
    expected = layer.double()(x.double())
    assert outputs.dtype == torch.bfloat16 and (outputs - expected).norm() < expected.norm() / 100
    assert calls.called == substituted


def test_a_compression_trains_through_it(calls):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv1d(1, 40, 3), nn.ReLU(), nn.Conv1d(40, 40, 16), nn.ReLU()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(40, 2)),
    )
    batches = [(torch.randn(8, 1, 40), torch.arange(8) % 2)] * 4
    mixed = {"device": "cpu", "precision": "bf16-mixed"}
    compress(model, batches, budget=Budget(macs=0.9), epochs=1, cycles=1, distil=0, **mixed)
    assert calls.called
