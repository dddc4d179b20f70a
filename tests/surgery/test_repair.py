"""What a removed unit still contributed on average stays in the network."""

import pytest
import torch
from torch import nn

from bayesnas.surgery.prunable import Prunable
from bayesnas.task import Batch
from tests.surgery.checks import Wired, assert_costs_are_exact, carried, enliven, mismatch, refitted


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
    repaired, plain = Prunable(model, inputs), Prunable(model, inputs)
    for unit in 0, 1:
        keep = repaired.keep.index_fill(0, repaired.groups[0].units[unit], False)
        repaired.cut(keep := repaired.legalise(keep, keep), carried(repaired, inputs))
        plain.cut(keep)
    unseen = torch.randn_like(inputs)
    assert mismatch(repaired.model, model, unseen) < 1e-5
    assert mismatch(plain.model, model, unseen) > 1e-2
    assert_costs_are_exact(repaired, inputs)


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
    network.cut(network.keep.index_fill(0, branch.units, False), carried(network, inputs))
    assert network.widths() == {"stem": 6, "branch.0": 0, "branch.2": 0, "head": 3}
    assert mismatch(network.model, model, torch.randn_like(inputs)) < 1e-5

    network.cut(network.keep.index_fill(0, stream.units[:2], False))
    model.head.weight.data[:, :2] = 0
    assert mismatch(network.model, model, inputs) < 1e-5

    resumed = Prunable(model, inputs)
    resumed.load_state_dict(network.state_dict())
    assert mismatch(resumed.model, network.model, inputs) == 0


def test_the_mean_output_is_unchanged_despite_zero_padding():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1))
    inputs = torch.randn(6, 3, 4, 4)
    network = Prunable(model, inputs)
    network.cut(torch.arange(8) < 3, carried(network, inputs))
    torch.testing.assert_close(network.model(inputs).mean((0, 2, 3)), model(inputs).mean((0, 2, 3)))


def test_padding_counts_in_no_repair():
    torch.manual_seed(0)
    model = Wired(lambda m, x: m.layers(x), layers=nn.Sequential(*mlp(3, 8, 2)))
    tokens, mask = torch.randn(64, 6, 3), torch.arange(6) < torch.randint(2, 7, (64, 1))
    weights = []
    for padding in 0.0, 50.0:
        batch = Batch((tokens.where(mask[..., None], padding),), {"attention_mask": mask})
        network = Prunable(model, batch)
        network.cut(torch.arange(8) < 4, refitted(network, batch))
        weights.append(network.model.state_dict())
    torch.testing.assert_close(*weights)


def mlp(inputs, hidden, outputs):
    return nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs)
