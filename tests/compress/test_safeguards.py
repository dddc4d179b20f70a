"""Default settings never hand back a ruined model."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from bayesnas.compress import compress
from bayesnas.engine.length import MOST_STEPS, usual_epochs
from bayesnas.errors import UserError
from bayesnas.search import Budget, Choice, search
from tests.surgery.checks import Wired
from tools.benchmarks import defaults
from tools.benchmarks.small_tasks import fit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def blobs(count):
    labels = torch.randint(10, (count,))
    return torch.randn(10, 32)[labels] * 0.6 + torch.randn(count, 32), labels


def mlp(inputs=32, outputs=10, norm=nn.Identity):
    layers = nn.Linear(inputs, 64), norm(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(64, outputs))


def fitted(model, inputs, targets, lr=3e-3):
    return fit(model, torch.optim.Adam(model.parameters(), lr), inputs, targets, 300)


def loader(inputs, targets, batch=64, shuffle=True):
    return DataLoader(TensorDataset(inputs, targets), batch, shuffle=shuffle)


def accuracy(model, inputs, labels):
    return float((model(inputs).argmax(1) == labels).float().mean())


@pytest.fixture
def unchecked(monkeypatch):
    """So that the steps must be right by themselves."""
    monkeypatch.setattr("bayesnas.compress.pipeline.Compression._cut_alone", lambda *_: None)


@pytest.mark.parametrize(("scale", "offset", "size"), [(100, 500, 1), (1e-3, 0, 1e3), (1, 0, 1e-3)])
def test_steps_suit_inputs_and_targets_of_any_scale(scale, offset, size, unchecked):
    inputs = torch.randn(1500, 10)
    targets = (inputs[:, 0].sin() + inputs[:, 3])[:, None]
    model = fitted(mlp(10, 1), inputs[:1000], targets[:1000])
    with torch.no_grad():
        model[0].weight /= scale
        model[0].bias -= offset * model[0].weight.sum(1)
        model[-1].weight *= size
        model[-1].bias *= size
    inputs, targets = inputs * scale + offset, targets * size
    small = compress(model, loader(inputs[:1000], targets[:1000]), budget=0.9, loss="mse").model
    before, after = (F.mse_loss(x(inputs[1000:]), targets[1000:]).sqrt() for x in (model, small))
    assert after < 1.5 * before < 0.5 * size


def test_a_learned_temperature_is_not_decayed_away(unchecked):
    model = Wired(
        lambda m, x: F.linear(F.normalize(m.body(x)), F.normalize(m.classes)) / m.temperature,
        body=mlp(outputs=32),
        classes=nn.Parameter(0.1 * torch.randn(10, 32)),
        temperature=nn.Parameter(torch.tensor(0.07)),
    )
    inputs, labels = blobs(3000)
    fitted(model, inputs[:1500], labels[:1500], 1e-3)
    small = compress(model, loader(inputs[:1500], labels[:1500]), budget=0.9).model
    assert 0.5 < small.temperature / model.temperature < 2
    assert (
        accuracy(small, inputs[1500:], labels[1500:])
        > accuracy(model, inputs[1500:], labels[1500:]) - 0.02
    )


@pytest.mark.parametrize("batch", [1, 4])
def test_fifty_samples_in_small_batches_keep_the_norms_statistics(batch, unchecked):
    inputs, labels = blobs(4000)
    model = fitted(mlp(norm=nn.BatchNorm1d), inputs[:2000], labels[:2000])
    small = compress(model, loader(inputs[:50], labels[:50], batch), budget=0.9, cycles=2).model
    assert (
        accuracy(small, inputs[2000:], labels[2000:])
        > accuracy(model, inputs[2000:], labels[2000:]) - 0.02
    )


def test_the_loaders_order_does_not_matter(unchecked):
    inputs, labels = blobs(5000)
    held_out, order = (inputs[3000:], labels[3000:]), labels[:3000].argsort()
    batches = loader(inputs[order], labels[order], shuffle=False)
    model = fitted(mlp(norm=nn.BatchNorm1d), inputs[:3000], labels[:3000])
    least = accuracy(model, *held_out) - 0.03
    assert accuracy(compress(model, batches, budget=0.9, epochs=3).model, *held_out) > least
    choice = Choice({"linear": nn.Linear(64, 64), "none": nn.Identity()})
    found = search(nn.Sequential(*mlp(norm=nn.BatchNorm1d)[:3], choice, nn.Linear(64, 10)), batches)
    assert accuracy(found.model, *held_out) > least


def test_training_that_does_harm_is_not_kept():
    inputs, labels = blobs(2000)
    model, batches = fitted(mlp(), inputs, labels), loader(inputs, labels)
    options = {"budget": 0.7, "cycles": 2, "sizes": [0.9]}
    alone = compress(model, batches, epochs=0, **options)
    result = compress(
        model, batches, epochs=1, optimizer=lambda p: torch.optim.Adam(p, 1.0), **options
    )
    torch.testing.assert_close(result.model.state_dict(), alone.model.state_dict())
    torch.testing.assert_close(result.sizes[0.9].state_dict(), alone.sizes[0.9].state_dict())
    assert result.score == alone.score > 0.9
    assert str(result.verdict).startswith(
        f"Accuracy: {result.dense.score:.2%} before, {result.score:.2%} after, on 200 held-out "
        f"samples; chance is 1"
    )
    assert "worse than the cut alone" in str(result.verdict) and not alone.verdict.note


@pytest.mark.parametrize("loss", ["cross_entropy", "mse", "bce"])
def test_a_model_at_chance_does_not_teach(loss):
    inputs, labels = blobs(600)
    labels = labels[torch.randperm(600)]
    targets = labels if loss == "cross_entropy" else F.one_hot(labels).float()
    with pytest.raises(UserError, match=r"no better than chance.*on 540 training samples"):
        compress(mlp(), loader(inputs, targets), loss=loss)
    result = compress(mlp(), loader(inputs, targets), loss=loss, distil=0, epochs=1, cycles=1)
    assert result.macs <= result.dense.macs / 2


def test_a_useful_model_of_a_rare_class_teaches():
    """It never names that class, so its accuracy is just that of chance."""
    inputs = torch.randn(2000, 4)
    labels = (torch.rand(2000) < 0.4 * (inputs[:, 0] > 1)).long()
    model = fitted(mlp(4, 2), inputs, labels, 1e-3)
    result = compress(model, loader(inputs, labels), epochs=1, cycles=1)
    assert result.dense.score == pytest.approx(result.verdict.chance, abs=0.01)


def test_a_default_length_counts_steps_and_work():
    assert usual_epochs(10, 300, 100, 1e6) == 10
    assert usual_epochs(10, 300, 4, 1e6) == 75
    assert usual_epochs(10, 300, 4, 1e12) == 10
    assert usual_epochs(10, 300, MOST_STEPS // 2, 1e6) == 2
    assert usual_epochs(10, 300, 10 * MOST_STEPS, 1e6) == 1


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_a_search_finds_the_kernel_whatever_the_size_of_its_targets(size):
    choice = Choice({f"k{k}": nn.Conv1d(8, 8, k, padding="same") for k in (1, 3, 9)})
    model, signals = (
        nn.Sequential(nn.Conv1d(1, 8, 1), choice, nn.Conv1d(8, 1, 1)),
        torch.randn(512, 1, 32),
    )
    targets = size * signals.roll(4, 2)
    found = search(
        model, loader(signals, targets, 32), loss="mse", budget=Budget(params=700), epochs=8
    )
    assert found.chosen == {"1": ["k9"]}
    assert F.mse_loss(found.model(signals), targets).sqrt() < 0.4 * size


@pytest.mark.parametrize(("size", "batch"), [(1e-3, 32), (1e3, 32), (1, 1)])
def test_a_search_learns_from_inputs_of_any_size_and_from_batches_of_one(size, batch):
    torch.manual_seed(0)
    choice = Choice({"linear": nn.Linear(16, 16), "none": nn.Identity()})
    norm = nn.BatchNorm1d(16) if batch == 1 else nn.Identity()
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), norm, choice, nn.Linear(16, 2))
    inputs = torch.randn(400, 4)
    labels = (inputs[:, 0] > 0.7).long()
    found = search(model, loader(size * inputs, labels, batch), epochs=2 if batch == 1 else 12)
    assert (found.model(size * inputs).argmax(1) == labels).float().mean() > 0.93


@pytest.mark.parametrize("seed", [1009, 1010, 1011])
def test_a_quick_part_of_the_compression_sweep(seed):
    assert (row := defaults.compression(seed))["ok"], row


@pytest.mark.parametrize("seed", [1012, 1013])
def test_a_quick_part_of_the_search_sweep(seed):
    assert (row := defaults.search(seed))["ok"], row
