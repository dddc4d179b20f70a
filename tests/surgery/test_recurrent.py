"""Cutting the hidden units of recurrent layers."""

import pickle

import pytest
import torch
from torch import nn

from bayesnas.compress.gated import GatedModel
from bayesnas.curvature import gate_curvature
from bayesnas.surgery.prunable import Prunable
from tests.surgery.checks import (
    Wired,
    assert_costs_are_exact,
    carried,
    cut_and_check,
    mismatch,
    random_mask,
    refitted,
)

STEPS = 3
KINDS = {"rnn": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _over_time(m, x):
    x = m.stem(x).relu()
    if m.layer.batch_first:
        return m.head(m.layer(x)[0].mean(1))
    return m.head(m.layer(x.transpose(0, 1))[0][-1])


def classifier(kind, **options):
    layer = KINDS[kind](6, 8, **options)
    head = nn.Linear(8 * (1 + layer.bidirectional), 3)
    return Wired(_over_time, stem=nn.Linear(2, 6), layer=layer, head=head), torch.randn(4, STEPS, 2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("rnn", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        ("gru", {"bias": False}),
        ("lstm", {"bias": False, "batch_first": True}),
    ],
)
def test_the_cut_equals_the_masked_layer(kind, options):
    model, inputs = classifier(kind, **options)
    network = Prunable(model, inputs)
    passes = ["l0", "l0_reverse", "l1", "l1_reverse"][: 4 if model.layer.bidirectional else 1]
    assert {group.name: len(group.units) for group in network.groups} == {"stem": 6} | {
        f"layer.{name}": 8 for name in passes
    }
    keep = random_mask(network)
    cut_and_check(model, network, keep, inputs)
    for group in network.groups[1:]:
        width = int(keep[group.units].sum())
        weight = network.model.get_parameter(group.name.replace(".", ".weight_hh_"))
        assert network.widths()[group.name] == weight.shape[1] == width
        assert network.model.layer.hidden_size == width < 8
    assert type(network.model.layer) is KINDS[kind]
    network.cut(random_mask(network, 0.8), refitted(network, inputs))
    assert_costs_are_exact(network, inputs)
    assert mismatch(pickle.loads(pickle.dumps(network.model)), network.model, inputs) == 0


def test_last_states_leave_each_pass_its_own_units():
    def both_ends(m, x):
        _, (hidden, memory) = m.layer(x)
        return m.head(torch.cat([hidden[-2], memory[-1]], 1))

    layer = nn.LSTM(2, 8, 2, batch_first=True, bidirectional=True)
    model, inputs = Wired(both_ends, layer=layer, head=nn.Linear(16, 3)), torch.randn(4, STEPS, 2)
    network = Prunable(model, inputs)
    assert [len(group.units) for group in network.groups] == [8] * 4
    cut_and_check(model, network, random_mask(network, 0.3), inputs)


def test_a_state_that_is_handed_on_ties_the_two_layers():
    model = Wired(
        lambda m, x: m.head(m.decoder(x, m.encoder(x)[1])[0][:, -1]),
        encoder=nn.RNN(2, 8, batch_first=True),
        decoder=nn.RNN(2, 8, batch_first=True),
        head=nn.Linear(8, 3),
    )
    inputs = torch.randn(4, STEPS, 2)
    network = Prunable(model, inputs)
    assert len(network.keep) == 8
    cut_and_check(model, network, random_mask(network), inputs)


def test_a_recurrent_residual_branch_can_go():
    model = Wired(
        lambda m, x: m.head(((y := m.stem(x)) + m.layer(y)[0]).mean(1)),
        stem=nn.Linear(2, 8),
        layer=nn.RNN(8, 8, batch_first=True),
        head=nn.Linear(8, 3),
    )
    inputs = torch.randn(4, STEPS, 2)
    network = Prunable(model, inputs)
    keep = random_mask(network)
    keep[-1] = False
    network.cut(keep, carried(network, inputs))
    assert network.widths()["layer.l0"] == 0
    assert_costs_are_exact(network, inputs)


def test_outputs_and_projections_are_left_whole():
    inputs = torch.randn(4, STEPS, 2)
    bare = Wired(lambda m, x: m.layer(x)[0], layer=nn.RNN(2, 8, 2, batch_first=True))
    assert Prunable(bare, inputs).left_whole == {"layer.l1": "the model's output"}
    model, inputs = classifier("lstm", proj_size=4, batch_first=True)
    model.head = nn.Linear(4, 3)
    assert Prunable(model, inputs).left_whole["stem"] == "no rule for lstm in layer"


def test_dropout_between_layers_follows_the_mode():
    model, inputs = classifier("rnn", num_layers=2, dropout=0.5)
    network = Prunable(model, inputs).model
    assert not network.train()(inputs).equal(network(inputs))
    torch.testing.assert_close(network.eval()(inputs), model.eval()(inputs))


def test_a_gate_acts_inside_the_recurrence():
    """Gates for each sample take another path than shared ones, which go on the weights."""
    model, inputs = classifier("gru", bidirectional=True, batch_first=True)
    network = Prunable(model.double(), inputs := inputs.double())
    gated = GatedModel(network)
    gated.active = True
    (found,) = gate_curvature(gated, [(inputs, None)], "mse", "exact").values()
    slopes = torch.autograd.functional.jacobian(
        lambda values: network.gating()(values[None], inputs), gated.gate.weight
    )
    torch.testing.assert_close(found, slopes.square().sum(1).mean(0), rtol=1e-8, atol=1e-14)


def test_a_refit_makes_up_for_a_copy_of_a_unit():
    model, _ = classifier("gru", batch_first=True)
    with torch.no_grad():
        for weight in model.layer.parameters():
            weight[1::8] = weight[::8]
        model.layer.weight_hh_l0[:, 1] *= 4
    inputs, errors = torch.randn(512, 3, 2), []
    for repair in carried, refitted:
        network = Prunable(model, inputs)
        keep = network.keep.clone()
        keep[network.groups[1].units[1]] = False
        network.cut(keep, repair(network, inputs))
        errors.append(mismatch(network.model, model, inputs))
    assert errors[1] < errors[0] / 10


def test_a_first_state_that_the_user_makes_follows_the_cut():
    def wiring(m, x):
        return m.head(m.layer(x, torch.zeros(2, len(x), m.hidden))[0][:, -1])

    model = Wired(wiring, hidden=8, layer=nn.GRU(2, 8, 2, batch_first=True), head=nn.Linear(8, 3))
    inputs = torch.randn(4, STEPS, 2)
    network = Prunable(model, inputs)
    cut_and_check(model, network, random_mask(network, 0.4), inputs)
    assert network.model.hidden == network.model.layer.hidden_size < 8
