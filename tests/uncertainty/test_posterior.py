"""Against closed forms and autograd, in float64."""

import math
from dataclasses import replace

import pytest
import torch
from torch import func, nn

from bayesnas.bayes.posterior import (
    best_scale,
    draws,
    laplace_variance,
    noise_variance,
    widest_scale,
)
from bayesnas.task import Task
from bayesnas.task.likelihoods import Bernoulli, Categorical
from bayesnas.uncertainty import Classes, Posterior, Values, laplace
from bayesnas.uncertainty.predictions import combine


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_linear_model_on_orthogonal_inputs_gets_the_exact_posterior():
    inputs, model = 3 * torch.linalg.qr(random(40, 3)).Q, nn.Linear(3, 1, bias=False).double()
    weight, held, new = model.weight.detach()[0], random(50, 3), random(5, 3)
    errors = 0.3 * random(50)
    options = {"loss": "mse", "curvature": "exact", "scale": 1, "draws": 4000}
    options["covariance"] = "diagonal"
    posterior = laplace(model, [(inputs, None)], [(held, held @ weight + errors)], **options)

    prior = torch.eye(3) / weight.square().mean()
    covariance = (inputs.T @ inputs / errors.square().mean() + prior).inverse()
    torch.testing.assert_close(posterior.variances["weight"][0].diag(), covariance)
    found = posterior.predict(new)
    torch.testing.assert_close(found.mean[:, 0], new @ weight)
    wanted = (new @ covariance @ new.T).diag()
    torch.testing.assert_close(found.model_variance[:, 0], wanted, rtol=0.1, atol=0)


@pytest.mark.parametrize("loss", ["cross_entropy", "bce"])
def test_a_classifiers_variances_are_those_of_the_gauss_newton_diagonal(loss):
    model, inputs = (
        nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double(),
        random(9, 4),
    )
    targets = torch.randint(3, [9]) if loss == "cross_entropy" else torch.randint(2, [9, 3])
    batches = list(zip(inputs.split(5), targets.split(5), strict=True))
    options = {"covariance": "diagonal", "curvature": "exact", "training_samples": 18}
    found = laplace(model, batches, batches, loss=loss, **options)

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    jacobians = func.jacrev(lambda w: func.functional_call(model, w, inputs))(weights)
    p = model(inputs).detach().sigmoid() if loss == "bce" else model(inputs).detach().softmax(1)
    hessians = (p * (1 - p)).diag_embed() if loss == "bce" else p.diag_embed() - _outer(p)
    for name, jacobian in jacobians.items():
        summed = torch.einsum("nc...,ncd,nd...->...", jacobian, hessians, jacobian)
        wanted = 1 / (2 * summed + 1 / weights[name].square().mean())
        torch.testing.assert_close(found.variances[name], wanted, rtol=1e-8, atol=0)


def _outer(rows):
    return rows[:, :, None] * rows[:, None]


def test_the_probability_is_the_integral_over_the_weight():
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.constant_(model.weight, 2)
    task = Task(likelihood=Bernoulli())
    posterior = Posterior(model, {"weight": torch.tensor([[18.0]])}, task, 0.5, draws=4000)
    grid = torch.linspace(-8, 8, 2001, dtype=torch.float64)
    wanted = (-grid.square() / 2).softmax(0) @ (2 + 3 * grid).sigmoid()
    one = torch.ones(1, 1).double()
    assert posterior.predict(one).probabilities.item() == pytest.approx(wanted.item(), abs=0.01)
    assert replace(posterior, scale=0).predict(one).logits.item() == pytest.approx(2)


def test_probabilities_are_averaged_and_a_confident_mistake_stays_finite():
    outputs = random(6, 4, 3)
    torch.testing.assert_close(
        combine(outputs, Categorical()).probabilities, outputs.softmax(2).mean(0)
    )
    torch.testing.assert_close(
        combine(outputs, Bernoulli()).probabilities, outputs.sigmoid().mean(0)
    )
    sure = combine(torch.tensor([[[500.0, 0]], [[500, 0]]]), Categorical())
    assert sure.scores(torch.tensor([1]))["log_likelihood"] == pytest.approx(-500)


def test_pruned_weights_stay_zero_and_dead_ones_keep_the_prior():
    weight = torch.tensor([0.0, 3, 4])
    variance = laplace_variance(weight, torch.tensor([1.0, 0, 1]), 10)
    assert variance.tolist() == pytest.approx([0, 12.5, 12.5 / 126])
    drawn = torch.stack(list(draws(weight, variance, 5, torch.Generator())))
    assert not drawn[:, 0].any() and len(drawn[:, 1].unique()) == 5


def test_the_noise_is_what_the_model_variance_leaves():
    known, noise = 2 * torch.rand(20_000, 2).double(), torch.tensor([0.5, 9]).double()
    found = noise_variance((known + noise).sqrt() * random(20_000, 2), known)
    torch.testing.assert_close(found, noise, rtol=0.06, atol=0)


def test_the_best_scale_is_found_and_may_be_zero():
    def merit(scale):
        return math.nan if scale > 1 or not scale else -abs(math.log(scale / 0.02))

    assert best_scale(merit) == pytest.approx(0.02, rel=0.3)
    assert best_scale(lambda scale: -scale) == 0


def test_the_widest_scale_gives_up_no_more_than_the_tolerance():
    def merit(scale):
        return math.nan if scale > 1 else -abs(scale - 0.01) * 100

    assert 0.04 / 1.16 < widest_scale(merit, 3) <= 0.04
    assert widest_scale(lambda scale: -1e12 * scale, 3) == 0


def test_scores_of_small_cases():
    chances = torch.tensor([[0.9, 0.1], [0.1, 0.9], [0.3, 0.7], [0.7, 0.3]]).double()
    likelihood = math.log(0.9 * 0.1 * 0.7 * 0.7) / 4
    wanted = {"log_likelihood": likelihood, "accuracy": 0.75, "ece": (0.4 + 0.3) / 2}
    targets = torch.tensor([0, 0, 1, 0])
    assert Classes(chances.log()).scores(targets) == pytest.approx(wanted)
    assert Classes(chances[:, 1].logit(), binary=True).scores(targets) == pytest.approx(wanted)

    targets = torch.tensor([3.9, -3.95])
    scores = Values(torch.zeros(2), torch.ones(2), 3 * torch.ones(2)).scores(targets)
    density = torch.distributions.Normal(0, 2).log_prob(targets).mean().item()
    assert (scores["coverage"], scores["log_likelihood"]) == pytest.approx((0.5, density))
