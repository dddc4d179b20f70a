import pytest
import torch
from torch import nn

from bayesnas.models.lenet import lenet5
from bayesnas.surgery.prunable import Prunable
from tests.surgery.checks import Wired, carried, enliven, random_mask


def mlp(*end):
    return nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4), *end)


def windows(m, x):
    tokens = m.embed(x).reshape(3 * len(x), 2, -1)
    return m.head((tokens + m.mlp(tokens)).reshape(len(x), 6, -1))


def time_first(m, x):
    tokens = m.embed(x).transpose(0, 1).flatten(0, 1)
    return m.head((tokens + m.mlp(tokens)).view(6, len(x), -1).transpose(0, 1))


def on_tokens(wiring, *end):
    return Wired(wiring, embed=nn.Linear(3, 4), mlp=mlp(*end), head=nn.Linear(4, 2)), (6, 3)


MODELS = {
    "flattened features": lambda: (lenet5((1, 8, 8), 3), (1, 8, 8)),
    "windows folded into the batch": lambda: on_tokens(windows),
    "time before the batch": lambda: on_tokens(time_first),
    "branch that ends in tanh": lambda: on_tokens(windows, nn.Tanh()),
    "two groups": lambda: (
        nn.Sequential(nn.Conv1d(2, 12, 1), nn.Conv1d(12, 4, 1, groups=2)),
        (2, 5),
    ),
}


@pytest.fixture(params=MODELS)
def case(request):
    torch.manual_seed(0)
    model, shape = MODELS[request.param]()
    inputs = torch.randn(3, *shape)
    return Prunable(enliven(model, inputs), inputs), inputs


def test_each_sample_has_its_own_gates_and_their_gradient(case):
    network, inputs = case
    together = torch.randn(3, len(network.keep), requires_grad=True)
    outputs = network.gating()(together, inputs)
    outputs.square().sum().backward()
    assert together.grad.any()
    for sample in range(3):
        alone = together.detach()[sample, None].requires_grad_()
        output = network.gating()(alone, inputs[sample, None])
        output.square().sum().backward()
        torch.testing.assert_close(output[0], outputs[sample])
        torch.testing.assert_close(alone.grad[0], together.grad[sample])


def test_folding_keeps_the_function_and_the_parameters_before_and_after_a_cut(case):
    network, inputs = case
    for _ in range(2):
        values = torch.randn(len(network.keep)).where(network.foldable(), 1)
        expected = network.gating()(values[None], inputs)
        parameters = set(network.model.parameters())
        network.fold(values)
        torch.testing.assert_close(network.model(inputs), expected)
        assert set(network.model.parameters()) == parameters
        network.cut(random_mask(network, 0.8), carried(network, inputs))


def test_zero_gates_equal_the_cut(case):
    network, inputs = case
    keep = random_mask(network)
    masked = network.gating()(keep.float().expand(3, -1), inputs)
    network.cut(keep)
    torch.testing.assert_close(network.model(inputs), masked)


def test_gates_of_the_wrong_length_are_refused():
    network = Prunable(mlp(), torch.randn(2, 4))
    with pytest.raises(ValueError, match=r"\[1 or batch, 10\]"):
        network.gating()(torch.ones(1, 11), torch.randn(2, 4))
