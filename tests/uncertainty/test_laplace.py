"""The public function, as a user calls it."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.trainer import Trainer
from bayesnas.errors import UserError
from bayesnas.task import Task
from bayesnas.task.likelihoods import Gaussian
from bayesnas.uncertainty import laplace
from tools.benchmarks.uncertainty import NOISE, regression_task

X, Y = torch.linspace(-1, 1, 32).view(8, 4), torch.arange(8) % 3


def test_intervals_cover_and_widen_away_from_the_data():
    task = regression_task(0, "cpu")
    torch.manual_seed(0)
    model, settings = task.build(), replace(task.settings, epochs=60)
    Trainer(model, task.train, settings, Hardware(settings), Task(likelihood=Gaussian())).train()
    posterior = laplace(model, task.train, task.validation, loss="mse")
    ((inputs, targets),) = task.test
    near, far = posterior.predict(inputs), posterior.predict(4 * inputs)
    low, high = near.interval(0.95)
    assert 0.92 <= ((low <= targets) & (targets <= high)).float().mean() <= 0.98
    assert near.noise_variance.sqrt().mean() == pytest.approx(NOISE, rel=0.2)
    assert far.model_variance.mean() > 5 * near.model_variance.mean() > 0
    assert posterior.scores(task.shifted)["coverage"] > 0.75


@pytest.mark.parametrize("covariance", ["kronecker", "diagonal"])
def test_an_overconfident_classifier_gets_likelier_and_better_calibrated(covariance):
    torch.manual_seed(0)
    model, inputs = nn.Linear(5, 3), torch.randn(2100, 5)
    targets = torch.multinomial(model(2 * inputs).softmax(1), 1)[:, 0]
    model.weight.data *= 12
    parts = zip(*(x.split([100, 1000, 1000]) for x in (inputs, targets)), strict=True)
    train, validation, test = ([part] for part in parts)
    posterior = laplace(model, train, validation, covariance=covariance)
    after, before = posterior.scores(test), replace(posterior, scale=0).scores(test)
    assert after["log_likelihood"] > before["log_likelihood"] + 0.3
    assert after["ece"] < before["ece"] / 3


def test_the_model_the_data_and_the_random_state_stay_as_they_were():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))
    inputs, state = X.clone(), copy.deepcopy(model.state_dict())
    loader, random = DataLoader(TensorDataset(X, Y), 4, shuffle=True), torch.get_rng_state()
    posterior = laplace(model, loader, loader, scale=1)
    whole, part = (posterior.predict(x).logits for x in (inputs, inputs[:3]))
    posterior.scores(loader)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and inputs.equal(X) and torch.get_rng_state().equal(random)
    torch.testing.assert_close(whole[:3], part)
    assert not replace(posterior, seed=1).predict(X).logits.allclose(whole)
    nn.init.zeros_(model[-1].weight)
    assert posterior.predict(X).logits.equal(whole)


@pytest.mark.parametrize("loss", ["cross_entropy", "bce", "mse"])
def test_outputs_for_each_position_of_signals_of_any_length(loss):
    def batch(length):
        classes, values = torch.randint(2, [4, length]), torch.rand(4, 2, length)
        return torch.randn(4, 1, length), classes if loss == "cross_entropy" else values

    posterior = laplace(nn.Conv1d(1, 2, 1), [batch(5)], [batch(5), batch(7)], loss=loss, draws=4)
    found = posterior.predict(batch(9)[0])
    assert (found.variance if loss == "mse" else found.probabilities).shape == (4, 2, 9)


@pytest.mark.parametrize(
    ("train", "validation", "settings", "message"),
    [
        ([], [(X, Y)], {}, "no samples"),
        ([(X, Y)], [], {}, "held-out batches hold no samples"),
        ([(X, Y)], None, {}, "held-out batches must be a list or a loader"),
        ([(X, Y)], [X], {}, "needs targets"),
        ([(X, Y)], [(X[:, :3], Y)], {}, r"does not fit inputs of shape \[8, 3\]"),
        ([(X, Y)], [(X, Y), (X[:, :3], Y)], {}, "does not fit the validation batches"),
        ([(X, Y)], [(X, Y), (X, Y[:5])], {}, r"targets of shape \[5\] do not fit"),
        ([(X, Y)], [(X, Y * 0 - 100)], {}, "no label that counts"),
        ([(X, Y)], [(X, X[:, :3])], {"loss": nn.L1Loss()}, "none of the likelihoods"),
        ([(X, Y)], [(X, Y + 1)], {}, "has classes 0 to 2"),
        ([(X, Y)], [(X, Y)], {"loss": "mse"}, r"shape \[8\] .* outputs of shape \[8, 3\]"),
        (
            [(X, Y)],
            [(X, X[:, :3]), (X, X[:, :3] / 0)],
            {"loss": "mse"},
            "targets are not all finite",
        ),
        ([(X, Y)], [(X * torch.nan, Y)], {}, "loss is not finite"),
        ([(X, Y)], [(X, Y), (X * torch.nan, Y)], {}, "outputs of Linear are not finite"),
        ([(X * torch.nan, Y)], [(X, Y)], {}, "curvature is not finite"),
        ([(X, Y)], [(X, Y)], {"loss": "hinge"}, "Unknown loss 'hinge'"),
        ([(X, Y)], [(X, Y)], {"darws": 4}, "did you mean draws"),
        ([(X, Y * 0 - 100)], [(X, Y)], {}, "training batches have no label that counts"),
        ([(X, Y)], [(X, Y)], {"covariance": "full"}, "one of kronecker, diagonal"),
        ([(X, Y)], [(X, Y)], {"covariance": "kronecker", "curvature": "diagonal"}, "no Kronecker"),
        ([(X, Y)], [(X, Y)], {"draws": 1}, "draws=1 is out of range"),
    ],
)
def test_a_mistake_is_named(train, validation, settings, message):
    with pytest.raises(UserError, match=message):
        laplace(nn.Linear(4, 3), train, validation, **settings)
