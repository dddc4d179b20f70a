import pytest
import torch

from bayesnas.errors import UserError
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.surgery.prunable import Prunable
from bayesnas.models.lenet import lenet5, lenet300
from bayesnas.models.resnet import resnet18, resnet20, resnet33, resnet56
from tests.surgery.checks import cut_and_check, enliven, random_mask


@pytest.mark.parametrize(
    ("build", "shape", "params", "macs"),
    [
        (lenet300, (1, 28, 28), 266_610, 266_200),
        (lenet5, (1, 28, 28), 431_080, 2_293_000),
        (resnet18, (3, 32, 32), 11_173_962, 555_422_720),
        (resnet20, (3, 32, 32), 269_722, 40_551_040),
        (resnet56, (3, 32, 32), 853_018, 125_485_696),
    ],
)
def test_sizes_are_the_published_ones(build, shape, params, macs):
    with torch.device("meta"):
        assert count_params(build()) == params
        assert count_macs(build(), torch.empty(1, *shape)) == macs


def test_resnet33_has_33_convolutions_and_takes_any_length():
    with torch.device("meta"):
        model = resnet33()
        assert sum(isinstance(module, torch.nn.Conv1d) for module in model.modules()) == 33
        assert round(count_params(model), -5) == 41_800_000
        assert model(torch.empty(2, 1, 3000)).shape == model(torch.empty(2, 1, 777)).shape == (2, 4)


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 17, 23), (2, 5, 30)])
def test_image_networks_take_odd_shapes(shape):
    with torch.device("meta"):
        for model in lenet300(shape, 7), lenet5(shape, 7), resnet20(shape[0], 7):
            assert model(torch.empty(2, *shape)).shape == (2, 7)


def test_lenet5_refuses_what_is_no_image():
    with pytest.raises(UserError, match="needs images"):
        lenet5((64,))


def test_every_layer_and_branch_of_resnet33_can_be_cut():
    torch.manual_seed(0)
    inputs = torch.randn(2, 1, 45)
    model = enliven(resnet33(), inputs)
    network = Prunable(model, inputs)
    assert list(network.left_whole) == ["fc"]
    assert sum(group.kind == "branch" for group in network.groups) == 16
    cut_and_check(model, network, random_mask(network, 0.4), inputs)
