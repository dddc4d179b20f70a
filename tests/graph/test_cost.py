import pytest
import torch
from torch import nn

from bayesnas.graph.cost import count_macs, count_params
from bayesnas.models.resnet import resnet20
from bayesnas.surgery.prunable import Prunable
from tests.surgery.checks import Wired, random_mask


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("build", "shape", "macs"),
    [
        (lambda: nn.Conv2d(6, 4, 3, stride=2, groups=2), (6, 7, 9), 4 * 3 * 9 * 3 * 4),
        (lambda: nn.Linear(5, 3), (7, 5), 7 * 5 * 3),
        (lambda: nn.LSTM(3, 5, batch_first=True), (7, 3), 7 * 4 * 5 * (3 + 5)),
        (
            lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
            (5, 8),
            5 * (4 * 8 * 8 + 2 * 8 * 16) + 2 * 5 * 5 * 8,
        ),
    ],
)
def test_macs_are_those_of_one_sample(build, shape, macs, device):
    with torch.device(device):
        assert count_macs(build(), torch.randn(3, *shape)) == macs


def test_counting_leaves_mode_and_statistics_alone():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    count_macs(model, torch.randn(5, 3))
    assert model.training
    assert not model[1].running_mean.any()


def test_shared_parameters_count_once():
    layer = nn.Linear(3, 3)
    assert count_params(Wired(None, first=layer, second=layer)) == 12


def test_marginal_cost_is_what_removing_the_unit_saves():
    torch.manual_seed(0)
    network = Prunable(resnet20(), torch.randn(2, 3, 8, 8))
    keep = random_mask(network, 0.7)
    for cost in network.macs, network.params:
        marginal = cost.marginal(keep)
        for unit in keep.nonzero()[::7, 0].tolist() + network.groups[-1].units.tolist():
            kept, removed = (cost(keep.index_fill(0, torch.tensor(unit), on)) for on in (1, 0))
            assert marginal[unit] == kept - removed
