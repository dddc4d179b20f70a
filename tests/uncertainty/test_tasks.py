"""Other batches, losses and outputs than a classifier's logits."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from bayesnas.uncertainty import laplace
from tests.curvature.networks import Net, randomised
from tests.curvature.test_tasks import FORMS, LABELS, TwoInputs
from tests.curvature.text_models import TEXTS, WORDS, padded, text_model

FIXED = {"scale": 1, "draws": 4, "curvature": "exact"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("form", FORMS)
def test_several_inputs(form):
    model, x = randomised(TwoInputs(), 2, 2)
    left, right = x.unbind(1)
    posterior = laplace(model, [FORMS[form](left, right, LABELS)], [(left, right, LABELS)], **FIXED)
    joined = Net(lambda m, x: m.inner(*x.unbind(1))["logits"], inner=model)
    wanted = laplace(joined, [(x, LABELS)], [(x, LABELS)], **FIXED)
    found = posterior.predict(left, right=right).logits
    torch.testing.assert_close(found, wanted.predict(x).logits)
    assert posterior.scores([(left, right, LABELS)]) == pytest.approx(wanted.scores([(x, LABELS)]))


@pytest.mark.parametrize("covariance", ["kronecker", "diagonal"])
@pytest.mark.parametrize("kind", ["classifier", "gpt2"])
def test_padding_counts_nowhere(kind, covariance):
    model, short, long = text_model(kind), padded(kind), padded(kind, 6, filler=2)
    options = FIXED | {"covariance": covariance}
    first, second = (laplace(model, [batch], [batch], **options) for batch in (short, long))
    torch.testing.assert_close(first.variances, second.variances)
    assert first.scores([short]) == pytest.approx(second.scores([long]))

    labels = first.task.load(short).targets
    loss = model(**short | {"labels": labels}).loss.item()
    assert replace(first, scale=0).scores([long])["log_likelihood"] == pytest.approx(-loss, 1e-5)
    chances = first.predict(input_ids=torch.tensor(TEXTS[:1])).probabilities
    assert chances.shape[-1] == WORDS
    torch.testing.assert_close(chances.sum(-1), torch.ones_like(chances[..., 0]))


@pytest.mark.parametrize("kind", ["classifier", "gpt2", "llama"])
def test_what_the_padding_holds_does_not_reach_the_factors(kind):
    model, batches = text_model(kind), [padded(kind, 6, filler) for filler in (0, 2)]
    first, second = (laplace(model, [batch], [batch], scale=1, draws=4) for batch in batches)
    assert len(first.correlations) >= 4
    torch.testing.assert_close(first.variances, second.variances)
    assert first.scores(batches[:1]) == pytest.approx(second.scores(batches[1:]))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("cross_entropy", nn.CrossEntropyLoss()),
        ("mse", nn.MSELoss()),
        ("bce", nn.BCEWithLogitsLoss()),
    ],
)
def test_a_function_that_is_a_likelihoods_loss_stands_for_it(name, function):
    model, x = randomised(nn.Linear(2, 3), 2)
    batches = [(x, LABELS if name == "cross_entropy" else torch.rand(5, 3).double())]
    named, given = (laplace(model, batches, batches, loss=x, **FIXED) for x in (name, function))
    torch.testing.assert_close(given.variances, named.variances)
    assert given.scores(batches) == named.scores(batches)


@pytest.mark.parametrize(
    ("loss", "squash"), [("bce", nn.Sigmoid()), ("cross_entropy", nn.Softmax(1))]
)
def test_probabilities_are_not_squashed_again(loss, squash):
    model, x = randomised(nn.Linear(2, 3), 2)
    batches = [(x, LABELS if loss == "cross_entropy" else torch.randint(2, [5, 3]))]
    wanted, found = (
        laplace(own, batches, batches, loss=loss, **FIXED)
        for own in (model, nn.Sequential(model, squash))
    )
    torch.testing.assert_close(found.predict(x).probabilities, wanted.predict(x).probabilities)
    torch.testing.assert_close(found.outputs(x)[0], squash(wanted.outputs(x)[0]))
    assert found.scores(batches) == pytest.approx(wanted.scores(batches))


@pytest.mark.parametrize("curvature", ["diagonal", "factored"])
def test_probabilities_may_be_exactly_zero_and_one(curvature):
    model, x = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid()), torch.tensor([[-1e5], [0], [1e5]])
    batches = [(x, torch.ones(3, 1))]
    posterior = laplace(model, batches, batches, loss="bce", curvature=curvature, scale=0)
    torch.testing.assert_close(posterior.predict(x).probabilities, model(x))


def test_logits_between_zero_and_one_are_still_logits():
    model, x = nn.Linear(1, 1), torch.rand(8, 1)
    model.load_state_dict({"weight": torch.tensor([[0.5]]), "bias": torch.tensor([0.2])})
    posterior = laplace(model, [x], [(x, x > 0.5)], loss="bce", scale=0)
    torch.testing.assert_close(posterior.predict(inputs=x).logits, model(x))


CHANNELS = {
    "image": (lambda: nn.Conv2d(2, 2, 1), lambda length: (2, length, 2), 1),
    "sequence": (lambda: nn.Linear(2, 2), lambda length: (length, 2), -1),
    "transposed": (
        lambda: Net(lambda m, x: m.conv(x.mT).mT, conv=nn.Conv1d(2, 2, 1)),
        lambda length: (length, 2),
        -1,
    ),
}


@pytest.mark.parametrize("layout", CHANNELS)
def test_each_channel_has_its_own_noise(layout):
    build, shape, axis = CHANNELS[layout]
    model, deviations = build().requires_grad_(False), torch.tensor([1, 0.1])

    def batch(length):
        outputs = model(inputs := torch.randn(400, *shape(length)))
        errors = torch.randn_like(outputs).movedim(axis, -1) * deviations
        return inputs, outputs + errors.movedim(-1, axis)

    posterior = laplace(model, [batch(3)], [batch(3), batch(5)], loss="mse", draws=2)
    torch.testing.assert_close(posterior.noise_variance.sqrt(), deviations, rtol=0.05, atol=0)
    inputs, targets = batch(7)
    low, high = posterior.predict(inputs).interval(0.95)
    inside = ((low <= targets) & (targets <= high)).movedim(axis, 0).flatten(1).double().mean(1)
    assert inside.tolist() == pytest.approx([0.95, 0.95], abs=0.02)


def test_a_model_that_always_draws_leaves_the_random_state_alone():
    model, x = randomised(Net(lambda m, x: nn.functional.dropout(m.fc(x)), fc=nn.Linear(2, 3)), 2)
    before = torch.get_rng_state()
    with torch.inference_mode():
        posterior = laplace(model, [x], [(x, LABELS)], draws=2)
    assert posterior.predict(x).logits.isfinite().all() and torch.get_rng_state().equal(before)
