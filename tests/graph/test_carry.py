"""What a removed unit still contributed on average stays in the network."""

import pytest
import torch
from torch import nn

from bayesnas.graph.compare import mismatch
from bayesnas.graph.gating import FixedGates
from bayesnas.graph.prunable import Prunable
from tests.graph.checks import Wired, assert_costs_are_exact, enliven


@pytest.mark.parametrize(
    "reader",
    [
        lambda: [nn.Conv2d(6, 4, 3)],
        lambda: [nn.Conv2d(6, 4, 3, bias=False)],
        lambda: [nn.Conv2d(6, 4, 3, bias=False), nn.BatchNorm2d(4)],
        lambda: [nn.Flatten(), nn.Linear(150, 4)],
    ],
    ids=["bias", "no bias", "batch norm", "flatten"],
)
def test_a_channel_with_a_zero_filter_leaves_its_constant(reader):
    torch.manual_seed(0)
    inputs = torch.randn(4, 3, 5, 5)
    model = nn.Sequential(nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6), nn.Sigmoid(), *reader())
    enliven(model, inputs)[0].weight.data[:2] = 0
    carried, plain = Prunable(model, inputs), Prunable(model, inputs)
    gates = torch.rand(len(plain.keep)) + 0.5
    expected = Prunable(model, inputs).gated(FixedGates(gates))
    for unit in 0, 1:
        keep = carried.keep.index_fill(0, carried.groups[0].units[unit], False)
        carried.cut(keep, carry=inputs, gates=gates)
        plain.cut(keep)
    unseen = torch.randn_like(inputs)
    assert mismatch(carried.gated(FixedGates(gates)), expected, unseen) < 1e-5
    assert mismatch(plain.gated(FixedGates(gates)), expected, unseen) > 1e-2
    assert_costs_are_exact(carried, inputs)


def test_a_dead_branch_leaves_its_constant_which_later_cuts_follow():
    torch.manual_seed(0)
    model = Wired(
        lambda m, x: m.head(((y := m.stem(x)) + m.branch(y)).relu()),
        stem=nn.Conv1d(2, 6, 1),
        branch=nn.Sequential(nn.Conv1d(6, 5, 1), nn.ReLU(), nn.Conv1d(5, 6, 1), nn.BatchNorm1d(6)),
        head=nn.Conv1d(6, 3, 1),
    )
    inputs = torch.randn(4, 2, 6)
    enliven(model, inputs).branch[2].weight.data.zero_()
    network = Prunable(model, inputs)
    stream, _, branch = network.groups
    network.cut(network.keep.index_fill(0, branch.units, False), carry=inputs)
    assert network.widths() == {"stem": 6, "branch.0": 0, "branch.2": 0, "head": 3}
    assert mismatch(network.model, model, torch.randn_like(inputs)) < 1e-5

    network.cut(network.keep.index_fill(0, stream.units[:2], False))
    model.head.weight.data[:, :2] = 0
    assert mismatch(network.model, model, inputs) < 1e-5

    resumed = Prunable(model, inputs)
    resumed.restore(network.keep, network.model.state_dict())
    assert mismatch(resumed.model, network.model, inputs) == 0


def test_the_mean_output_is_unchanged_despite_zero_padding():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1))
    inputs = torch.randn(6, 3, 4, 4)
    network = Prunable(model, inputs)
    network.cut(torch.arange(8) < 3, carry=inputs)
    torch.testing.assert_close(network.model(inputs).mean((0, 2, 3)), model(inputs).mean((0, 2, 3)))
