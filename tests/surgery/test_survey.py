"""What one measurement says of twins, branches and awkward layers."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from bayesnas.errors import UserError
from bayesnas.surgery.prunable import Prunable
from bayesnas.surgery.removal import PARTS, branch_importance, removal_losses
from bayesnas.task import Batch, Task
from bayesnas.task.likelihoods import Bernoulli, Categorical, Gaussian
from tests.surgery.checks import UNLABELLED, Wired, carried, mismatch, refitted, survey


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def uncorrelated(samples, signals):
    return torch.linalg.qr(torch.randn(samples, signals)).Q.contiguous() * samples**0.5


def units_of(network, name):
    return next(group.units for group in network.groups if group.name == name)


def without(model, inputs, name, places, repair=refitted):
    network = Prunable(model, inputs[:4])
    keep = network.keep.index_fill(0, units_of(network, name)[places], False)
    network.cut(network.legalise(keep, keep), repair(network, inputs))
    return network.model


@pytest.mark.parametrize("concatenated", [False, True])
def test_one_twin_is_free_and_the_other_costs_as_much_as_both(concatenated):
    """Six independent signals of one size, the first of which is there twice."""
    sources, head = torch.eye(6)[[0, 1, 2, 0, 3, 4, 5]], nn.Linear(7, 1)
    head.weight.data = torch.tensor([[1, 3, 4, 1, 5, 6, 7.0]])
    parts = {"a": sources[:3], "b": sources[3:]} if concatenated else {"a": sources}
    layers = {name: nn.Linear(6, len(rows)) for name, rows in parts.items()}
    for name, rows in parts.items():
        layers[name].weight.data = rows
    model = Wired(
        lambda m, x: m.head(torch.cat([getattr(m, name)(x) for name in parts], 1)),
        head=head,
        **layers,
    )
    network = Prunable(model, (inputs := uncorrelated(4000, 6))[:4])
    found = survey(network, inputs).importance[torch.cat([units_of(network, x) for x in parts])]
    free, dear = sorted(found[[0, 3]].tolist())
    assert free < 0.02 and dear == pytest.approx((1 + 1) ** 2, rel=0.02)
    assert found[[1, 2, 4, 5, 6]].tolist() == pytest.approx([9, 16, 25, 36, 49], rel=0.02)


def test_a_wide_float32_layer_of_rank_one_needs_one_input():
    model = nn.Sequential(nn.Linear(2, 1200), nn.Linear(1200, 3))
    model[0].weight.data[:, 1] *= 1e-4
    model[0].weight.data[:, 0].uniform_(0.5, 1)
    model[0].bias.data += 30
    model[1].weight.data.abs_()
    network = Prunable(model, (inputs := torch.randn(6000, 2))[:4])
    found, units = survey(network, list(inputs.split(1000))), units_of(network, "0")
    losses = found.importance[units]
    variance = model(inputs).var(0).sum().item()
    assert losses.min() >= 0 and 0.5 * variance < losses.sum() < 2 * variance
    assert losses.topk(8).values.sum() > 0.95 * losses.sum()
    network.cut(network.keep.index_fill(0, units[losses.argsort()[:-8]], False), found.repair)
    assert (network.model(inputs) - model(inputs)).square().mean(0).sum() < 1e-3 * variance


def test_inputs_of_very_different_scales_in_one_layer():
    """Each signal is there twice. The weights undo the scales, so the losses are those at 1."""
    inputs, found = torch.randn(4000, 4), []
    for scales in torch.ones(8), torch.tensor([1e-3, 1e3]).repeat_interleave(4):
        model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 1))
        model[0].weight.data = torch.eye(4)[[0, 0, 1, 2, 1, 2, 3, 3]] * scales[:, None]
        model[1].weight.data = torch.arange(1.0, 9)[None] / scales
        network = Prunable(model, inputs[:4])
        found.append(survey(network, inputs).importance[units_of(network, "0")].sort().values)
        assert mismatch(without(model, inputs, "0", [0, 2, 5, 7]), model, inputs) < 0.01
    assert found[1][:4].max() < 0.01 * found[1][-1]
    torch.testing.assert_close(found[0][4:], found[1][4:], rtol=0.02, atol=0)


@pytest.mark.parametrize("kind", ["linear", "pooled convolution"])
def test_batches_of_one_measure_what_one_batch_does(kind):
    if kind == "linear":
        layers, shape = [nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 2)], (128, 8)
    else:
        layers = [nn.Conv1d(8, 6, 1), nn.Tanh(), nn.Conv1d(6, 2, 1), nn.AdaptiveAvgPool1d(1)]
        shape = 128, 8, 5
    network = Prunable(nn.Sequential(*layers), inputs := torch.randn(shape))
    whole, single = (survey(network, x, method="exact") for x in (inputs, list(inputs.split(1))))
    torch.testing.assert_close(single.repair.means, whole.repair.means)
    units = units_of(network, "0")
    torch.testing.assert_close(single.importance[units], whole.importance[units], rtol=0.15, atol=0)


def test_ranks_together_measure_what_one_would_on_all_their_samples():
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    parts = [torch.randn(40, 5).double(), torch.randn(24, 5).double() + 0.3]
    networks, meeting, sent = [Prunable(model, x) for x in parts], Barrier(2, timeout=30), [0, 0]

    def on_rank(rank):
        def average(tensors):
            for tensor in tensors:
                sent[rank] = tensor.clone()
                meeting.wait()
                tensor.copy_(sum(sent) / 2)
                meeting.wait()

        return survey(networks[rank], parts[rank], method="exact", average=average, ranks=2)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(on_rank, range(2))
    alone = survey(networks[0], parts, method="exact")
    for found in first, second:
        torch.testing.assert_close(found.repair.means, alone.repair.means)
        ours, theirs = (vars(x.repair.inputs["2.weight"][0]) for x in (found, alone))
        torch.testing.assert_close(ours["correlation"], theirs["correlation"])
    assert first.importance.equal(second.importance)
    torch.testing.assert_close(first.importance, alone.importance, rtol=0.05, atol=0)


@pytest.mark.parametrize("method", ["factored", "exact"])
def test_padding_counts_in_no_loss(method):
    layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    model, tokens = Wired(lambda m, x: m.layers(x), layers=layers), torch.randn(32, 6, 3)
    mask, found = torch.arange(6) < torch.randint(2, 6, (32, 1)), []
    for padding in 0.0, 50.0:
        batch = Batch((tokens.where(mask[..., None], padding),), {"attention_mask": mask})
        torch.manual_seed(1)
        found.append(survey(Prunable(model, batch), batch, method=method))
    torch.testing.assert_close(found[0].importance, found[1].importance)
    expected = layers[:2](tokens[mask]).mean(0)
    torch.testing.assert_close(found[1].repair.means["layers.2.weight"][0], expected)


@pytest.mark.parametrize("frozen", [False, True], ids=["a second output", "no_grad"])
def test_a_layer_that_the_loss_does_not_reach_is_repaired_too(frozen):
    def wiring(m, x):
        x = m.stem(x)
        with torch.set_grad_enabled(not frozen and torch.is_grad_enabled()):
            other = m.other(x)
        return m.head(x), other

    model = Wired(wiring, stem=nn.Linear(3, 6), head=nn.Linear(6, 2), other=nn.Linear(6, 2))
    inputs = torch.randn(1000, 3) + 1
    assert mismatch(without(model, inputs, "stem", [0, 1]), model, inputs) < 0.03


def test_a_weight_may_be_used_with_several_strides():
    def wiring(m, x):
        x = m.stem(x)
        coarse = F.conv1d(x, m.twice.weight, m.twice.bias, stride=3, padding=2)
        return torch.cat([coarse, m.twice(x)], 2)

    model = Wired(wiring, stem=nn.Conv1d(2, 5, 1, bias=False), twice=nn.Conv1d(5, 3, 3))
    inputs = torch.randn(256, 2, 12)
    assert mismatch(without(model, inputs, "stem", [0]), model, inputs) < 0.03


def test_a_layer_may_get_no_rows_in_some_batches():
    def wiring(m, x):
        x = m.stem(x)
        return m.head(x[:, :1]).sum(1) + m.head(x[:, 1:]).sum(1)

    model = Wired(wiring, stem=nn.Linear(3, 6), head=nn.Linear(6, 2))
    network, batches = Prunable(model, torch.randn(4, 3, 3)), [torch.randn(256, 1, 3)]
    keep = network.keep.index_fill(0, units_of(network, "stem")[:2], False)
    network.cut(keep, refitted(network, batches))
    assert mismatch(network.model, model, torch.randn(64, 3, 3)) < 0.05


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_sample_that_is_not_finite_is_refused(bad):
    network = Prunable(nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2)), torch.ones(2, 3))
    inputs = torch.randn(8, 3)
    inputs[5] = bad
    with pytest.raises(UserError, match="not finite"):
        survey(network, inputs, Task(labelled=False))


def residual(gain=1.0):
    return Wired(
        lambda m, x: m.head(((y := m.stem(x)) + gain * m.branch(y)).tanh()),
        stem=nn.Linear(6, 8),
        branch=nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)),
        head=nn.Linear(8, 3),
    ).double()


def removed(model, inputs, gain=1.0):
    """The outputs when the branch gives its mean."""
    return model.head(((y := model.stem(inputs)) + gain * model.branch(y).mean(0)).tanh())


def removal_loss(model, batch, task):
    network = Prunable(model, batch)
    means = carried(network, batch.args[0]).branches
    return removal_losses(network.model, network.coupling, means, task, [batch], batch.samples)


LIKELIHOODS = {
    Gaussian(2.0): lambda x: torch.distributions.Normal(x, 2),
    Bernoulli(): lambda x: torch.distributions.Bernoulli(logits=x),
    Categorical(): lambda x: torch.distributions.Categorical(logits=x),
    Categorical(softening=4): lambda x: torch.distributions.Categorical(logits=x / 4),
}


@pytest.mark.parametrize("likelihood", LIKELIHOODS, ids=str)
def test_a_branch_costs_twice_the_divergence_that_its_removal_makes(likelihood):
    """This one saturates, so scaling it a little would change nothing."""
    model, inputs = residual(300), torch.randn(64, 6).double()
    (found,) = removal_loss(
        model, Batch.of(inputs), Task(likelihood=likelihood, labelled=False)
    ).values()
    ends = map(LIKELIHOODS[likelihood], (model(inputs), removed(model, inputs, 300)))
    assert found == pytest.approx(2 * torch.distributions.kl_divergence(*ends).sum().item() / 64)


def test_a_loss_that_is_no_likelihood_is_measured_by_its_squared_changes():
    model, inputs, targets = residual(), torch.randn(64, 6).double(), torch.randn(64, 3).double()
    batch, task = Batch((inputs,), {}, targets), Task(likelihood=None, criterion=F.l1_loss)
    ours, theirs = ((x - targets).abs().mean(1) for x in (removed(model, inputs), model(inputs)))
    (found,) = removal_loss(model, batch, task).values()
    assert found == pytest.approx((ours - theirs).view(PARTS, -1).sum(1).square().sum().item() / 64)

    model.head.weight.data[:, 0] *= 1e-3
    model.branch[0].weight.data[:, 0] *= 1e-3
    network = Prunable(model, batch, task)
    stream = survey(network, batch, task).importance[units_of(network, "stem")]
    assert 0 < stream[0] < 1e-3 * stream[1:].min()


@pytest.mark.parametrize("loss", [1e-6, 0.5, 9.0, 14.9])
def test_at_its_importance_a_branch_costs_as_much_to_narrow_as_to_remove(loss):
    inner = [np.array([0.1, 0.9, 4.0]), np.array([2.0, 8.0])]
    price = branch_importance(loss, inner) / len(inner)
    narrowing = sum(min(own, price / len(group)) for group in inner for own in group)
    assert narrowing == pytest.approx(loss, rel=1e-4)


def test_a_branch_is_the_more_important_the_more_its_removal_costs():
    inner, losses = [np.array([0.1, 0.9, 4.0])], [-1e-9, 1, 5 - 1e-6, 5, 50, np.nan]
    found = [branch_importance(loss, inner) for loss in losses]
    assert found[0] == 0 and (np.diff(found) > 0).all() and np.isfinite(np.float32(found[-1]))
    assert found[2:4] == pytest.approx([12, 12], rel=1e-5) and branch_importance(3, []) == 3


def test_a_survey_weighs_a_branch_against_its_own_units():
    model, inputs = residual(), torch.randn(64, 6).double()
    found = survey(network := Prunable(model, inputs), inputs).importance.double().numpy()
    ((unit, loss),) = removal_loss(model, Batch.of(inputs), UNLABELLED).items()
    inner = [found[units_of(network, "branch.0")]]
    assert found[unit] == pytest.approx(branch_importance(loss, inner), rel=1e-4)


def test_a_large_batch_is_measured_in_halves_with_the_same_result(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 8), nn.Tanh(), nn.Linear(8, 3)).eval()
    x, seen = torch.randn(256, 128), []
    network = Prunable(model, x[:2], UNLABELLED)
    network.model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    halved = survey(network, [x], method="exact").importance
    assert seen == [128, 128]
    monkeypatch.setattr("bayesnas.surgery.survey.LEAST_SAMPLES", 1000)
    torch.testing.assert_close(
        halved, survey(network, [x], method="exact").importance, rtol=0.02, atol=0
    )
