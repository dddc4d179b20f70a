import copy
import time

import pytest
import torch
from torch import nn

from bayesnas.compress import Budget, compress
from bayesnas.engine import latency as timing
from bayesnas.graph.cost import count_macs, count_params
from tests.surgery.checks import Wired

QUICK = {"epochs": 1, "cycles": 3, "curvature_samples": 128, "device": "cpu"}


def accuracy(model, batch):
    return float((model(batch[0]).argmax(1) == batch[1]).float().mean())


@pytest.fixture(scope="module")
def compressed(trained, digits):
    before, random_state = copy.deepcopy(trained.state_dict()), torch.get_rng_state()
    settings = QUICK | {"epochs": 4, "cycles": 6, "sizes": [0.5]}
    result = compress(trained, digits[0], budget=Budget(macs=0.2), **settings)
    torch.testing.assert_close(trained.state_dict(), before, rtol=0, atol=0)
    assert torch.get_rng_state().equal(random_state)
    return result


def test_the_size_reached_is_the_size_asked_for(compressed, trained, digits):
    images = digits[1][0]
    assert compressed.macs == count_macs(compressed.model, images)
    assert compressed.params == count_params(compressed.model) < count_params(trained) / 2
    assert 0.97 * 0.2 <= compressed.macs / count_macs(trained, images) <= 0.2


def test_the_result_is_accurate_and_trains(compressed, trained, digits):
    assert accuracy(compressed.model, digits[1]) > accuracy(trained, digits[1]) - 0.03
    model = copy.deepcopy(compressed.model).train()
    model(digits[1][0]).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_widths_are_round(compressed):
    *hidden, outputs = compressed.widths.values()
    assert all(width < 8 or width % 8 == 0 for width in hidden) and max(hidden) > 8
    assert outputs == 10 and compressed.left_whole == {"8": "the model's output"}


def test_a_size_on_the_way_is_kept(compressed, digits):
    (model,) = compressed.sizes.values()
    assert compressed.macs < count_macs(model, digits[1][0]) <= compressed.dense.macs / 2
    assert accuracy(model, digits[1]) > 0.9


def test_two_budgets_both_hold_and_one_binds(trained, digits):
    result = compress(trained, digits[0], budget=Budget(macs=0.5, params=3000), **QUICK)
    shares = result.macs / result.dense.macs / 0.5, result.params / 3000
    assert 0.97 <= max(shares) <= 1


def test_a_latency_budget_follows_the_clock_not_the_macs(trained, digits, monkeypatch):
    def clock(models, inputs):
        return [2 + (count_macs(model, inputs) / 1000) ** 0.7 for model in models]

    monkeypatch.setattr(timing, "milliseconds", clock)
    result = compress(trained, digits[0], budget=Budget(latency=0.6), multiple=1, **QUICK)
    before, after = clock([trained, result.model], digits[1][0])
    assert 0.5 < after / before <= 0.6


def test_the_clock_times_each_model():
    def sleeper(seconds):
        return Wired(lambda _, x: time.sleep(seconds))

    slow, fast = timing.milliseconds([sleeper(0.03), sleeper(0.01)], torch.zeros(1))
    assert slow >= 30 > fast >= 10


def residual(width, gain):
    """A branch with most of the MACs, whose effect is in proportion to `gain`."""
    torch.manual_seed(0)
    return Wired(
        lambda m, x: m.head((y := m.stem(x)) + gain * m.branch(y)),
        stem=nn.Linear(6, 12),
        branch=nn.Sequential(nn.Linear(12, width), nn.Tanh(), nn.Linear(width, 12)),
        head=nn.Linear(12, 3),
    )


def imitating(model, loss):
    inputs = torch.randn(256, 6)
    targets = model(inputs).detach()
    targets = (targets > 0).float() if loss == "bce" else targets
    return list(zip(inputs.split(32), targets.split(32), strict=True))


@pytest.mark.parametrize("loss", ["mse", "bce"])
def test_a_useless_branch_goes_whole(loss):
    model = residual(40, gain=1e-5)
    result = compress(model, imitating(model, loss), budget=Budget(macs=108), loss=loss, **QUICK)
    assert result.widths == {"stem": 12, "branch.0": 0, "branch.2": 0, "head": 3}
    inputs = torch.randn(64, 6)
    assert ((result.model(inputs) > 0) == (model(inputs) > 0)).float().mean() > 0.9


def test_a_useless_branch_stays_if_the_budget_would_go_unused():
    model = residual(200, gain=0)
    result = compress(model, imitating(model, "mse"), budget=Budget(macs=0.5), loss="mse", **QUICK)
    assert 0.97 * 0.5 <= result.macs / result.dense.macs <= 0.5


@pytest.mark.parametrize("curvature", ["diagonal", "exact"])
def test_each_estimator_finds_the_inputs_that_matter(curvature):
    torch.manual_seed(0)
    model = nn.Linear(6, 2)
    model.weight.data[:, [0, 2, 5]] *= 0.01
    settings = QUICK | {"cycles": 1, "loss": "mse", "curvature": curvature}
    result = compress(model, imitating(model, "mse"), budget=Budget(macs=0.5), **settings)
    slopes = torch.autograd.functional.jacobian(result.model, torch.zeros(1, 6))
    assert slopes[0, 0, 0].nonzero().flatten().tolist() == [1, 3, 4]


def test_distillation_follows_the_teacher_against_the_labels(trained, digits):
    wrong = [(images, (labels + 1) % 10) for images, labels in digits[0]]
    unguarded = QUICK | {"safeguards": False}  # by these labels, the teacher is below chance
    taught, untaught = (compress(trained, wrong, distil=d, **unguarded).model for d in (1, 0))
    assert accuracy(taught, digits[1]) > 0.9 > 0.5 > accuracy(untaught, digits[1])
