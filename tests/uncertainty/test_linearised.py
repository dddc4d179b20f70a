"""Slopes through operators that PyTorch cannot differentiate forwards as they are."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from bayesnas.errors import UserError
from bayesnas.uncertainty import laplace
from bayesnas.uncertainty.linearised import value_and_slope
from tests.curvature.networks import Net

X, LABELS = torch.linspace(-9, 9, 80).sin().view(5, 4, 4), torch.arange(5) % 3


def recurrent(kind, **options):
    return Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=kind(4, 4, batch_first=True, **options))


def attention(m, x):
    heads = m.project(x).unflatten(2, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).flatten(1)


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    padding = torch.tensor([[False, False, False, True]])
    return Net(
        lambda m, x: m.body(x, src_key_padding_mask=padding.expand(len(x), -1))[:, 0],
        body=nn.TransformerEncoder(layer, 1),
    )


MODELS = {  # with the number of layers that get factors
    "lstm": (lambda: recurrent(nn.LSTM, num_layers=2, bidirectional=True), 8),
    "gru": (lambda: recurrent(nn.GRU), 2),
    "weight norm": (lambda: nn.Sequential(weight_norm(nn.Conv1d(4, 3, 4)), nn.Flatten()), 0),
    "attention": (lambda: Net(attention, project=nn.Linear(4, 4)), 1),
    "encoder": (encoder, 2),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", MODELS)
def test_slopes_are_those_of_central_differences(name):
    model = MODELS[name][0]().eval().requires_grad_(False)
    weights, exact = dict(model.named_parameters()), copy.deepcopy(model).double()
    direction = {key: torch.randn_like(weight) for key, weight in weights.items()}

    def moved(step):
        changed = {key: w.double() + step * direction[key].double() for key, w in weights.items()}
        return torch.func.functional_call(exact, changed, X.double())

    found = value_and_slope(lambda w: torch.func.functional_call(model, w, X), weights, direction)
    wanted = moved(0).float(), ((moved(1e-6) - moved(-1e-6)) / 2e-6).float()
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_draws_grow_linearly_even_in_inference_mode(name):
    build, layers = MODELS[name]
    posterior = laplace(build(), [X], [(X, LABELS)], draws=2, scale=1)
    assert posterior.linearised and len(posterior.correlations) == layers
    with torch.inference_mode():
        point, near, far = (replace(posterior, scale=s).outputs(X.clone()) for s in (0, 1, 4))
    assert (near - point).abs().mean() > 0.01
    torch.testing.assert_close(far - point, 2 * (near - point), rtol=1e-4, atol=1e-4)


class BackwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def test_without_a_forward_derivative_the_posterior_is_diagonal():
    model = Net(lambda m, x: BackwardOnly.apply(m.fc(x[:, 0])), fc=nn.Linear(4, 3))
    batches = [(X, LABELS), (-X, LABELS)]
    with pytest.warns(UserWarning, match="Its posterior is diagonal"):
        found = laplace(model, iter(batches), batches, scale=1)
    wanted = laplace(model, batches, batches, scale=1, covariance="diagonal")
    assert found.outputs(X).equal(wanted.outputs(X))
    with pytest.raises(UserError, match="Net cannot be linearised"):
        laplace(model, batches, batches, covariance="kronecker")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3)).to(dtype)
    batches = [(X.to(dtype), LABELS)]
    posterior = laplace(model, batches, batches, covariance="kronecker", draws=4)
    outputs = posterior.outputs(X.to(dtype))
    assert outputs.isfinite().all() and outputs.float().std(0).min() > 0
