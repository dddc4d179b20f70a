"""Priors on weights, on problems whose true zeros are known."""

import pytest
import torch
from torch import nn

from bayesnas.bayes.groupings import SPANS, WeightPrior
from bayesnas.bayes.groups import Groups
from bayesnas.bayes.priors import Prior
from bayesnas.bayes.units import UnitPrior
from bayesnas.compress import Priors, compress

ALL = slice(None)
# Groups of each shape in a weight [filters, channels, rows, columns].
ZEROS = {
    "single": [(1, 2, 0, 1), (3, 0, 2, 2)],
    "shape": [(ALL, 1, 2, 0)],
    "row": [(ALL, 1, 2, ALL)],
    "column": [(ALL, 1, ALL, 0)],
    "row_and_column": [(ALL, 1, 2, ALL), (ALL, 2, ALL, 0)],
    "channel": [(ALL, 1, ALL, ALL)],
    "group_shape": [(ALL, ALL, 2, 0)],
    "group_row": [(ALL, ALL, 2, ALL)],
    "group_column": [(ALL, ALL, ALL, 0)],
    "group_row_and_column": [(ALL, ALL, 2, ALL), (ALL, ALL, ALL, 0)],
    "filter": [(2, ALL, ALL, ALL)],
}
SETTINGS = {"loss": "mse", "lambda_": 0.02, "epochs": 2, "cycles": 1, "distil": 0, "device": "cpu"}


def noisy_copy(model, shape):
    """Batches of the model's outputs. Its weights then move a little off the truth."""
    inputs = torch.randn(1024, *shape)
    targets = model(inputs).detach()
    targets += 0.05 * torch.randn_like(targets)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return list(zip(inputs.split(64), targets.split(64), strict=True))


@pytest.mark.parametrize("name", SPANS)
def test_a_grouping_zeroes_groups_of_its_own_shape(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten())
    expected = torch.zeros(4, 3, 3, 3, dtype=torch.bool)
    for group in ZEROS[name]:
        expected[group] = True
    truth = torch.randn(expected.shape).sign() * ~expected
    # Lone zeros are no whole group, so only the single prior may take them.
    for lone in ZEROS["single"]:
        truth[lone] = 0
    model[0].weight.data = truth
    result = compress(model, noisy_copy(model, (3, 3, 3)), prior=Priors(conv=[name]), **SETTINGS)
    assert (result.model.get_parameter("0.weight") == 0).equal(expected)
    assert result.zeros == expected.sum() and result.params == result.dense.params


def test_zero_rows_and_columns_are_cut_out_and_not_counted_as_zeros():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4))
    for layer in model[0], model[2]:
        layer.weight.data = torch.randn_like(layer.weight).sign()
    model[0].weight.data[:, 4] = model[0].weight.data[1] = model[2].weight.data[:, 3] = 0
    prior = Priors(linear=["row", "column"])
    result = compress(model, noisy_copy(model, (6,)), prior=prior, **SETTINGS)
    assert result.model.get_parameter("0.weight").shape == (3, 5)
    assert (result.macs, result.zeros) == (3 * 5 + 4 * 3, 0)


def test_weights_end_to_end_update_as_they_would_alone():
    torch.manual_seed(0)
    shapes = [torch.Size([4, 3, 5]), torch.Size([2, 6])]
    joint = WeightPrior(shapes, [["shape", "filter"], ["column"]], threshold=0.001)
    alone = [
        Prior(Groups.spanning(shapes[0], [0]), Groups.spanning(shapes[0], [1, 2])),
        Prior(Groups.spanning(shapes[1], [0])),
    ]
    weights, curvatures = ([torch.rand(shape) for shape in shapes] for _ in range(2))
    for _ in range(2):
        joint.update(*(torch.cat([x.flatten() for x in xs]) for xs in (weights, curvatures)), 0.1)
        for prior, weight, curvature in zip(alone, weights, curvatures, strict=True):
            prior.update(weight, curvature, 0.1)
    torch.testing.assert_close(joint.switch, torch.cat([prior.switch for prior in alone]))


def test_the_closed_form_for_lone_gates_is_where_the_updates_settle():
    curvature, ones = torch.tensor([0.0, 0.3, 2, 50]), torch.ones(4)
    closed = UnitPrior([torch.arange(4)], None, 1).settled(ones, curvature, ones)
    iterated = Prior(Groups.spanning([4])).settled(ones, curvature, ones)
    torch.testing.assert_close(closed, iterated, atol=1e-4, rtol=1e-4)
