"""The cut network as a module: it trains, shrinks, saves and exports."""

import copy
import pickle
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torchvision.ops import StochasticDepth

from bayesnas.deploy.capture import capture
from bayesnas.errors import UserError
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.models.lenet import lenet5, lenet300
from bayesnas.models.resnet import resnet20
from bayesnas.operators.table import OPERATORS
from bayesnas.surgery.prunable import Prunable
from tests.surgery.checks import (
    Wired,
    carried,
    cut_and_check,
    enliven,
    mask_within,
    random_mask,
)


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return torch.randn(6, 3, 8, 8)


def noisy_model(extra=lambda m, x: x):
    def wiring(m, x):
        x = m.stem(x)
        return m.head(extra(m, x + m.branch(x)).mean((2, 3)))

    return Wired(
        wiring,
        stem=nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        branch=nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), StochasticDepth(0.5, "row")),
        head=nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 4)),
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_cut_network_is_one_of_its_own(clone):
    torch.manual_seed(0)
    inputs = torch.randn(4, 1, 8, 8)
    network = Prunable(lenet5((1, 8, 8)), inputs)
    network.cut(random_mask(network), carried(network, inputs))
    twin, expected = clone(network.model), network.model(inputs)
    network.model.fc1.select.index.zero_()
    torch.testing.assert_close(twin(inputs), expected)


def test_a_head_that_runs_only_in_training_is_cut_with_what_it_reads(inputs):
    model = noisy_model(lambda m, x: x + m.auxiliary(x) if m.training else x)
    model.auxiliary = nn.Sequential(nn.Conv2d(8, 5, 1), nn.ReLU(), nn.Conv2d(5, 1, 1))
    network = Prunable(model, inputs)
    network.cut(random_mask(network, 0.5))
    assert network.model.auxiliary[0].in_channels == network.widths()["stem.0"] < 8
    assert network.model.auxiliary[0].out_channels == 5
    assert network.model.train()(inputs).shape == (6, 4)


def test_a_layer_that_a_python_branch_passed_over_keeps_its_inputs(inputs):
    model = Wired(
        lambda m, x: (m.usual if x.mean() < 1 else m.rare)(m.second(m.first(x))),
        first=nn.Conv2d(3, 6, 1),
        second=nn.Conv2d(6, 8, 1),
        usual=nn.Conv2d(8, 2, 1),
        rare=nn.Conv2d(8, 2, 1),
    )
    network = Prunable(model, inputs)
    assert network.left_whole["second"].startswith("rare did not run on the first batch")
    network.cut(network.legalise(~network.keep, network.keep))
    assert network.widths()["first"] == 1
    assert network.model(inputs + 2).shape == (6, 2, 8, 8)


def test_the_callers_model_is_never_changed(inputs):
    model = noisy_model()
    before = copy.deepcopy(model.state_dict())
    network = Prunable(model, inputs)
    network.model(inputs).sum().backward()
    network.fold(torch.rand(len(network.keep)))
    network.cut(random_mask(network), carried(network, inputs))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


def test_kept_indices_let_optimiser_state_follow_repeated_cuts(inputs):
    network = Prunable(resnet20().to(memory_format=torch.channels_last), inputs)
    followers = {name: p.detach().clone() for name, p in network.model.named_parameters()}
    for _ in range(2):
        size = count_params(network.model)
        plan, left = network.cut(random_mask(network, 0.8)), dict(network.model.named_parameters())
        followers = {name: plan.part(name, followers[name]) for name in left}
        torch.testing.assert_close(followers, dict(network.model.named_parameters()))
        assert count_params(network.model) < size
    weight = network.model.get_parameter("stem.0.weight")
    assert weight.is_contiguous(memory_format=torch.channels_last)


def test_coupled_layers_are_cut_once_so_the_size_asked_for_is_reached(inputs):
    model = enliven(resnet20(), inputs)
    network, budget = Prunable(model, inputs), 0.5 * count_macs(model, inputs)
    cut_and_check(model, network, mask_within(network, budget), inputs)
    assert 0.97 * budget <= count_macs(network.model, inputs) <= budget


def test_widths_round_up_with_the_best_units(inputs):
    network = Prunable(resnet20(), inputs)
    scores = torch.rand(len(network.keep))
    keep = network.legalise(scores > 0.4, scores, multiple=8)
    for group in network.groups:
        inside, ranks = keep[group.units], scores[group.units]
        assert inside.all() or not inside.any() or ranks[inside].min() > ranks[~inside].max()
    network.cut(keep)
    widths = set(network.widths().values()) - {10}
    counts = [int(keep[group.units].sum()) for group in network.groups if group.kind == "channels"]
    assert {count % 8 for count in counts if count > 8} == {0}
    assert widths - {0, 16, 32, 64}


def test_the_smallest_legal_network_keeps_one_path():
    network = Prunable(lenet5(), torch.randn(2, 1, 28, 28))
    network.cut(network.legalise(~network.keep, torch.rand(len(network.keep))))
    assert network.widths() == {"conv1": 1, "conv2": 1, "fc1": 1, "fc2": 10}
    assert network.model.fc1.weight.shape == (1, 1)


def test_input_pixels_are_units():
    model, inputs = lenet300(), torch.randn(2, 1, 28, 28)
    network = Prunable(model, inputs)
    keep = torch.zeros_like(network.keep)
    for group in network.groups:
        count = {"fc1 inputs": 97, "fc1": 71, "fc2": 33}[group.name]
        keep[group.units[torch.randperm(len(group.units))[:count]]] = True
    cut_and_check(model, network, keep, inputs)
    assert count_macs(network.model, inputs) == 9560


def test_masks_that_cannot_be_cut_are_refused(inputs):
    network = Prunable(noisy_model(), inputs)
    everything = network.keep
    with pytest.raises(UserError, match=r"leaves conv2d in stem\.0 no channels"):
        network.cut(~everything)
    network.cut(random_mask(network, 0.3))
    with pytest.raises(ValueError, match="earlier cut"):
        network.cut(everything)


def test_a_wrong_rule_is_caught_before_any_cut(inputs, monkeypatch):
    monkeypatch.setitem(OPERATORS, "softmax", OPERATORS["clone"])
    network = Prunable(noisy_model(lambda m, x: x.softmax(1)), inputs)
    assert "a cut changes head.1" in network.left_whole["stem.0"]
    dense, keep = network.model, network.keep.index_fill(0, network.groups[0].units[:4], False)
    with pytest.raises(RuntimeError, match="differs from the masked one"):
        network.cut(keep)
    assert network.model is dense


def test_tensors_made_in_the_forward_pass_follow_the_device(inputs):
    model = noisy_model(lambda m, x: x + torch.arange(6, device=x.device))
    network = Prunable(model, inputs)
    network.cut(random_mask(network))
    assert network.model.to("meta")(inputs.to("meta")).is_meta


LOAD = """
import sys, torch
inputs, expected = torch.load("case.pt")
model = torch.export.load("model.pt2").module()
for batch in 1, 6:
    torch.testing.assert_close(model(inputs[:batch]), expected[:batch])
assert "bayesnas" not in sys.modules
"""


def test_the_file_is_smaller_and_loads_with_pytorch_alone(inputs, tmp_path):
    model = lenet5((3, 8, 8))
    network = Prunable(model, inputs)
    network.cut(random_mask(network, 0.3), carried(network, inputs))
    for name, module in ("dense.pt2", model), ("model.pt2", network.model):
        torch.export.save(capture(module, inputs), tmp_path / name)
    assert (tmp_path / "model.pt2").stat().st_size < (tmp_path / "dense.pt2").stat().st_size / 4
    torch.save((inputs, network.model.eval()(inputs).detach()), tmp_path / "case.pt")
    subprocess.run([sys.executable, "-I", "-c", LOAD], cwd=tmp_path, check=True)


def test_a_module_may_be_named_as_a_keyword():
    layers = {"in": nn.Linear(4, 6), "is it": nn.ReLU(), "lambda": nn.Linear(6, 2)}
    model, inputs = nn.Sequential(OrderedDict(layers)), torch.randn(3, 4)
    torch.testing.assert_close(Prunable(model, inputs).model(inputs), model(inputs))


def test_a_selection_follows_its_channels_after_it_has_come_to_pick_them_all():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 4, 1), nn.Flatten(), nn.Linear(8, 2))
    network = Prunable(model, inputs := torch.randn(4, 1, 2))
    features = network.coupling.columns(network.coupling.layers[1])
    channels, keep = network.coupling.parents[features], network.keep.clone()
    for gone in features[:1], [channels[1], features[1]], [channels[2], *features[2:4]]:
        keep[gone] = False
        network.cut(keep)
    assert network.model[2].select.index.tolist() == [0, 1, 2, 3]
    assert network.model(inputs).shape == (4, 2)
