import torch
from torch import nn

from bayesnas.surgery.prunable import Prunable
from tests.surgery.checks import Wired, carried, mismatch


def test_what_zeros_leave_idle_is_cut_without_changing_the_function():
    torch.manual_seed(0)
    model = Wired(
        lambda m, x: m.head((y := m.second(m.first(x).tanh())) + m.branch(y)),
        first=nn.Linear(4, 6),
        second=nn.Linear(6, 5),
        branch=nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 5)),
        head=nn.Linear(5, 2),
    )
    first, second = model.first.weight.data, model.second.weight.data
    first[0] = second[:, 1] = model.branch[0].weight.data[:] = model.head.weight.data[:, 4] = 0
    second[:4, 2] = 0  # so only an idle unit reads this one
    inputs = torch.randn(8, 4)
    network = Prunable(model, inputs)
    network.cut(network.active(), carried(network, inputs))
    assert network.widths() == {"first": 3, "second": 4, "branch.0": 0, "branch.2": 0, "head": 2}
    assert mismatch(network.model, model, torch.randn(8, 4)) < 1e-5
