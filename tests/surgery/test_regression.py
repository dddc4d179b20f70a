"""Channels that others can stand in for."""

import pytest
import torch
from torch import nn

from bayesnas.surgery.prunable import Prunable
from tests.surgery.checks import carried, mismatch, refitted


def with_twins(reader):
    """Channel 1 is channel 0 scaled and shifted, and channel 2 is a constant."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(8, 5, 1), reader())
    model[0].weight.data[1], model[0].weight.data[2] = 2 * model[0].weight.data[0], 0
    return model, torch.randn(256, 8, 12)


READERS = {
    "pointwise": lambda: nn.Conv1d(5, 3, 1),
    "patches": lambda: nn.Conv1d(5, 3, 3, stride=2, dilation=2, bias=False),
    "a wide kernel": lambda: nn.Sequential(nn.Upsample(250), nn.Conv1d(5, 3, 240)),
    "transposed": lambda: nn.ConvTranspose1d(5, 3, 1),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_refit_makes_up_for_a_twin_and_a_constant(reader):
    model, inputs = with_twins(READERS[reader])
    errors = []
    for repair in refitted, carried:
        network = Prunable(model, inputs)
        keep = network.keep.index_fill(0, network.groups[0].units[1:3], False)
        network.cut(keep, repair(network, inputs))
        errors.append(mismatch(network.model, model, torch.randn_like(inputs)))
    ridge = 0.06 if reader == "a wide kernel" else 0.02  # it has few rows for each column
    assert errors[0] < ridge and errors[1] > 0.2


def test_a_shifted_copy_is_explained_by_its_neighbours():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 2, 2, bias=False), nn.Conv1d(2, 3, 3))
    model[0].weight.data = torch.eye(2)[:, None]
    model[1].weight.data[:, 1, 2] = 0  # the one tap that reaches beyond the other channel's
    inputs = torch.randn(256, 1, 12)
    network = Prunable(model, inputs)
    network.cut(
        network.keep.index_fill(0, network.groups[0].units[1], False),
        refitted(network, inputs),
    )
    assert mismatch(network.model, model, torch.randn_like(inputs)) < 0.02
