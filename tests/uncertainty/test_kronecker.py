"""The default posterior against dense matrices, in float64."""

import pickle
from dataclasses import replace

import pytest
import torch
from torch import func, nn
from torch.nn import functional as F

from bayesnas.uncertainty import laplace, measure
from bayesnas.uncertainty import posterior as posterior_module
from tests.curvature.networks import NETWORKS, Net, randomised

EXACT = {"curvature": "exact", "scale": 1, "prior": 3.0}
LABELS = torch.arange(5) % 3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def dense_covariance(layer, curvature):
    """Of `[weight | bias]`, row by row."""
    weight, bias = layer.weight.detach().flatten(1), layer.bias.detach()[:, None]
    priors = torch.cat([x.square().mean().expand_as(x) for x in (weight, bias)], 1)
    return (curvature + (1 / (EXACT["prior"] * priors.flatten())).diag()).inverse()


def variances_of(posterior, prefix=""):
    weight, bias = (posterior.variances[prefix + name] for name in ("weight", "bias"))
    return torch.cat([weight.flatten(1), bias[:, None]], 1).flatten()


def with_ones(rows):
    return F.pad(rows, (0, 1), value=1)


LINEAR_MODELS = {
    "linear": (lambda: nn.Linear(3, 2), (3,)),
    "grouped convolution": (lambda: nn.Conv1d(4, 4, 3, groups=2), (4, 3)),
}


@pytest.mark.parametrize("name", LINEAR_MODELS)
def test_linear_regression_gets_its_exact_posterior(name):
    build, shape = LINEAR_MODELS[name]
    model, new = randomised(build(), *shape)
    inputs = 1 + torch.randn(20, *shape).double().cumsum(-1)
    held_out = [(new, model(new).detach() + 0.5)]
    posterior = laplace(model, inputs.split(7), held_out, loss="mse", draws=4000, **EXACT)

    def jacobian(x):
        found = func.jacrev(lambda w: func.functional_call(model, w, x).flatten())
        weight, bias = found(dict(model.named_parameters())).values()
        return torch.cat([weight.flatten(2), bias[..., None]], 2).flatten(1).detach()

    covariance = dense_covariance(model, jacobian(inputs).T @ jacobian(inputs) / 0.5**2)
    torch.testing.assert_close(variances_of(posterior), covariance.diag())
    found, wanted = posterior.predict(new), (jacobian(new) @ covariance @ jacobian(new).T).diag()
    torch.testing.assert_close(found.mean, model(new))
    torch.testing.assert_close(found.model_variance.flatten(), wanted, rtol=0.12, atol=0)


def test_a_classifier_has_the_factors_of_each_layer_and_a_diagonal_elsewhere(monkeypatch):
    monkeypatch.setattr(measure, "HELD_BATCHES", 2)
    model, x = randomised(nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Linear(4, 3)), 2)
    batches = list(zip(x.split(2), LABELS.split(2), strict=True))
    posterior = laplace(model, iter(batches), batches, training_samples=50, **EXACT)

    p = model(x).detach().softmax(1)
    hessians = p.diag_embed() - p[:, :, None] * p[:, None]
    for index in 0, 2:
        rows, results = with_ones(model[:index](x)), model[: index + 1](x)
        slopes = func.vmap(func.jacrev(model[index + 1 :]))(results)
        g, a = (slopes.mT @ hessians @ slopes).mean(0), rows.T @ rows / len(x)
        covariance = dense_covariance(model[index], 50 * torch.kron(g, a))
        torch.testing.assert_close(variances_of(posterior, f"{index}."), covariance.diag())
    diagonal = laplace(model, batches, batches, training_samples=50, covariance="diagonal", **EXACT)
    for name in "1.weight", "1.bias":
        torch.testing.assert_close(posterior.variances[name], diagonal.variances[name])


def test_a_wide_layer_is_related_in_blocks(monkeypatch):
    monkeypatch.setattr(measure, "MOST_ENTRIES", 8)
    model, x = randomised(nn.Linear(4, 4), 4)
    posterior = laplace(model, [x], [(x, model(x).detach() + 1)], loss="mse", **EXACT)
    blocks = (rows.T @ rows for rows in (x[:, :2], with_ones(x[:, 2:])))
    curvature = torch.kron(torch.eye(4).double(), torch.block_diag(*blocks))
    torch.testing.assert_close(variances_of(posterior), dense_covariance(model, curvature).diag())


@pytest.mark.parametrize("name", NETWORKS)
def test_any_network_has_a_variance_for_each_weight(name):
    model, x = NETWORKS[name]()
    posterior = laplace(model, [x], [(x, model(x).argmax(1))], covariance="kronecker", draws=2)
    for key, weight in model.named_parameters():
        assert posterior.variances[key].shape == weight.shape
        assert (posterior.variances[key] > 0).equal(weight != 0)
    torch.testing.assert_close(posterior.outputs(x).mean(0), model(x))


def test_a_weight_that_is_also_an_embedding_and_a_pruned_one_stay_diagonal():
    def forward(m, x):
        return F.linear(m.sparse(m.dense(m.words(x))), m.words.weight)

    model = Net(forward, words=nn.Embedding(3, 4), dense=nn.Linear(4, 4), sparse=nn.Linear(4, 4))
    model.sparse.weight.data[0, 1] = 0
    posterior = laplace(model, [LABELS], [(LABELS, LABELS)], draws=2)
    assert [layer.names for layer in posterior.correlations] == [["dense.weight", "dense.bias"]]
    assert posterior.variances["sparse.weight"][0, 1] == 0


@pytest.mark.parametrize("tolerance", [1, 5])
def test_tuning_gives_up_its_tolerance_whether_or_not_the_slopes_are_kept(tolerance, monkeypatch):
    model, x = nn.Linear(3, 1).double().requires_grad_(False), torch.randn(200, 3).double()
    train, validation = (
        [x[:4]],
        [(part, model(part) + 0.1 * part[:, :1].sin()) for part in x.split(50)],
    )
    posterior = laplace(model, train, validation, loss="mse", draws=8, tolerance=tolerance)

    def merit(scale):
        return 200 * posterior.tuned(validation, scale).scores(validation)["log_likelihood"]

    best = max(map(merit, torch.logspace(-8, 1, 19).tolist()))
    assert merit(1.2 * posterior.scale) < best - tolerance < merit(posterior.scale) + 0.5
    monkeypatch.setattr(posterior_module, "MOST_KEPT", 0)
    assert replace(posterior).tuned(validation).scale == posterior.scale


def test_a_posterior_survives_pickling():
    model, x = randomised(nn.Linear(2, 3), 2)
    posterior = laplace(model, [x], [(x, LABELS)], scale=1, draws=3)
    assert pickle.loads(pickle.dumps(posterior)).outputs(x).equal(posterior.outputs(x))
