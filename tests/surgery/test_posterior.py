"""Factors, predicted losses and repaired weights against a dense solution."""

import copy
from dataclasses import dataclass, field
from math import ceil
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.optimize import isotonic_regression
from torch import nn
from torch.nn import functional as F

from bayesnas.curvature.kronecker import MOST_ENTRIES, kronecker_factors
from bayesnas.curvature.stream import Estimator
from bayesnas.surgery.ordering import GATE_FLOOR, GATE_POWER, ROUND_SHARE
from bayesnas.surgery.prunable import Prunable
from bayesnas.task import Batch
from tests.surgery.checks import UNLABELLED, Wired, mismatch, survey
from tests.surgery.dense import DenseLayer


@dataclass
class Case:
    """`plain` computes the same with layers that hooks can see, whose `names` are by weight."""

    model: nn.Module
    shape: tuple
    uniform: bool = False
    widest: int = 10_000
    most_entries: int = MOST_ENTRIES
    plain: nn.Module | None = None
    names: dict = field(default_factory=dict)


def mlp(hidden=8, bias=True):
    return nn.Sequential(nn.Linear(5, hidden), nn.Tanh(), nn.Linear(hidden, 3, bias=bias))


def read_by(layer):
    head = nn.Conv2d(layer.out_channels, 2, 1), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(nn.Conv2d(2, 6, 1), nn.Tanh(), layer, nn.Tanh(), *head)
    return Case(model, (8, 2, 6, 5))


def heads():
    def attend(m, x):
        q, k, v = (f(x).unflatten(2, (-1, 2)).transpose(1, 2) for f in (m.q, m.k, m.v))
        return m.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)).mean(1)

    parts = {name: nn.Linear(5, 8) for name in "qkv"}
    return Case(Wired(attend, **parts, out=nn.Linear(8, 3)), (16, 4, 5))


def stream():
    def wiring(m, x):
        x = m.stem(x).sin()
        x = m.back(m.inner(x).tanh()).add_(x)
        return m.head(F.elu(x + m.skip(x), inplace=True))

    sizes = {"stem": (5, 6), "inner": (6, 4), "back": (4, 6), "skip": (6, 6), "head": (6, 2)}
    return Case(Wired(wiring, **{name: nn.Linear(*x) for name, x in sizes.items()}), (48, 5))


def shared():
    def wiring(m, x):
        return m.head(m.twice(m.twice(m.stem(x).tanh()).tanh()).tanh())

    layers = {"stem": nn.Linear(5, 6), "twice": nn.Linear(6, 6), "head": nn.Linear(6, 2)}
    return Case(Wired(wiring, **layers), (48, 5))


def step(kind, driven, back, hidden, memory):
    if kind is nn.RNN:
        return (driven + back).tanh(), memory
    if kind is nn.GRU:
        reset, stay, _ = (driven + back).sigmoid().chunk(3, 1)
        return (driven.chunk(3, 1)[2] + reset * back.chunk(3, 1)[2]).tanh().lerp(hidden, stay), 0
    enter, stay, new, leave = (driven + back).chunk(4, 1)
    memory = stay.sigmoid() * memory + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def recurrent(kind):
    def unrolled(m, x):
        hidden, memory = x.new_zeros(len(x), 5), 0
        for driven in m.ih(m.stem(x)).unbind(1):
            hidden, memory = step(kind, driven, m.hh(hidden), hidden, memory)
        return m.head(hidden)

    layer, names, linear = kind(3, 5, batch_first=True), {}, {}
    for side in "ih", "hh":
        weight, names[f"layer.weight_{side}_l0"] = getattr(layer, f"weight_{side}_l0"), side
        linear[side] = own = nn.Linear(*weight.shape[::-1])
        own.weight, own.bias = weight, getattr(layer, f"bias_{side}_l0")
    ends = {"stem": nn.Linear(4, 3), "head": nn.Linear(5, 2)}
    model = Wired(lambda m, x: m.head(m.layer(m.stem(x))[0][:, -1]), layer=layer, **ends)
    return Case(model, (16, 4, 4), plain=Wired(unrolled, **linear, **ends), names=names)


CASES = {
    "linear": lambda: Case(mlp(), (48, 5)),
    "tokens": lambda: Case(nn.Sequential(*mlp(), nn.Tanh()), (16, 2, 5)),
    "a new bias": lambda: Case(mlp(bias=False), (48, 5)),
    "no bias": lambda: Case(mlp(bias=False), (48, 5), uniform=True),
    "blocks": lambda: Case(mlp(12), (48, 5), widest=6, most_entries=72),
    "stride": lambda: read_by(nn.Conv2d(6, 4, 3, 2, 1)),
    "same padding": lambda: read_by(nn.Conv2d(6, 4, (3, 1), padding="same", dilation=2)),
    "reflection": lambda: read_by(nn.Conv2d(6, 4, (1, 3), padding=(0, 1), padding_mode="reflect")),
    "groups": lambda: read_by(nn.Conv2d(6, 4, 2, padding=1, groups=2)),
    "transposed": lambda: read_by(nn.ConvTranspose2d(6, 4, 3, 2, 1, output_padding=1)),
    "heads": heads,
    "stream": stream,
    "a shared weight": shared,
    "flattened": lambda: Case(
        nn.Sequential(nn.Conv1d(4, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)), (48, 4, 4)
    ),
    "rnn": lambda: recurrent(nn.RNN),
    "gru": lambda: recurrent(nn.GRU),
    "lstm": lambda: recurrent(nn.LSTM),
}
# Here a gate's mean is taken over other rows than the oracle's, so the factors are checked alone.
UNCORRECTED = "tokens", "reflection", "a shared weight"
SEQUENCES = "tokens", "heads", "rnn", "gru", "lstm"  # whose losses rise as their layers empty


class Solved:
    def __init__(self, case, corrected):
        self.corrected = corrected
        self.case, self.inputs = case, torch.randn(case.shape).double() + 0.5
        self.plain = (case.plain or case.model).double()
        self.network = Prunable(case.model.double(), self.inputs, uniform=case.uniform)
        self.sites = self.network.sites.layers
        self.layers = {
            name: DenseLayer(
                self.plain, self.path(name), self.inputs, not case.uniform, case.widest
            )
            for name in self.sites
        }
        assert mismatch(self.plain, case.model, self.inputs) < 1e-12 and self.layers
        self.survey = survey(
            self.network, self.inputs, method="exact", most_entries=case.most_entries
        )

    def path(self, name):
        return self.case.names.get(name, name.removesuffix(".weight"))

    def lost(self, name, units):
        own = self.sites[name].units
        return torch.from_numpy(
            np.isin(own, units) | np.isin(self.network.coupling.parents[own], units)
        )

    def added(self, gone, going):
        """The loss of each unit that goes in one round, after those before it."""
        found = np.zeros(len(going))
        for name, layer in self.layers.items():
            masks = [self.lost(name, [*gone, *going[:count]]) for count in range(len(going) + 1)]
            steps = torch.stack([layer.loss(mask) for mask in masks]).diff(dim=0)
            found += (steps @ layer.optimism(masks[0])).numpy()
        return found

    def corrections(self, units):
        """Towards the curvature of each unit's gates. What is fed back in time has none."""
        if not self.corrected:
            return np.ones(len(units))
        measured, predicted, convolved = np.zeros(len(units)), np.zeros(len(units)), False
        for name, layer in self.layers.items():
            for place, unit in enumerate(units):
                if (lost := self.lost(name, [unit])).any() and "_hh_" not in name:
                    measured[place] += float(layer.gates[..., lost].sum(2).square().mean(1).sum())
                    predicted[place] += float(layer.loss(lost, repair=False).sum())
                    convolved |= layer.convolves
        ours, theirs = (x / x.mean() + GATE_FLOOR for x in (measured, predicted))
        return (measured.sum() / predicted.sum()) ** convolved * (ours / theirs) ** GATE_POWER


@pytest.fixture(scope="module", params=CASES)
def solved(request):
    torch.manual_seed(0)
    if request.param not in UNCORRECTED:
        return Solved(CASES[request.param](), corrected=True)
    with mock.patch("bayesnas.surgery.ordering._corrections", return_value=1.0):
        return Solved(CASES[request.param](), corrected=False)


def test_factors(solved):
    layers = {name: site.layer for name, site in solved.sites.items()}
    batches, estimator = [Batch.of(solved.inputs)], Estimator("exact", UNLABELLED, None)
    factors = kronecker_factors(
        solved.network.model,
        layers,
        batches,
        len(solved.inputs),
        estimator,
        solved.case.most_entries,
    )
    for name, dense in solved.layers.items():
        gram = factors[name].inputs
        torch.testing.assert_close((gram.mean, gram.rows), (dense.mean, dense.rows))
        assert gram.widest == min(solved.case.widest, dense.inputs.shape[1])
        for span, block in zip(gram.spans, gram.blocks(centred=dense.centred), strict=True):
            torch.testing.assert_close(block, dense.inputs[:, span, span], rtol=1e-9, atol=1e-12)
        for span, block in factors[name].outputs():
            torch.testing.assert_close(block, dense.outputs[:, span, span], rtol=1e-9, atol=1e-14)


def test_predicted_losses(solved, request):
    network, importance = solved.network, solved.survey.importance
    groups = [g.units[~network.locked[g.units]] for g in network.groups if g.kind != "branch"]
    assert any(map(len, groups))
    for units in filter(len, groups):
        order = units[importance[units].argsort()].numpy()
        steps = np.zeros(0)
        while (done := len(steps)) < len(order):
            going = order[done:][: ceil(ROUND_SHARE * (len(order) - done))]
            steps = np.append(steps, solved.added(order[:done], going))
        expected = isotonic_regression(steps * (corrections := solved.corrections(order))).x
        fed_back = any(solved.lost(name, order).any() for name in solved.layers if "_hh_" in name)
        if request.node.callspec.params["solved"] in SEQUENCES and not fed_back:  # a last state
            expected *= len(order) / np.arange(len(order), 0, -1)
        np.testing.assert_allclose(importance[order], expected, rtol=1.1e-3)
        assert (corrections * [solved.added([], [unit])[0] for unit in order]).argmin() == 0


def test_repaired_weights(solved):
    network, scores = copy.copy(solved.network), solved.survey.importance
    keep = network.keep.clone()
    for group in network.groups:
        keep[group.units[1::3]] = False
    keep = network.legalise(keep, scores)
    assert not keep.all()
    after, repaired = np.append(keep, True), copy.deepcopy(network.model)
    expected = copy.deepcopy(solved.plain)
    solved.survey.repair.apply(repaired, after)
    for name, dense in solved.layers.items():
        weight, carried = dense.repaired(solved.lost(name, np.flatnonzero(~after)))
        found = repaired.get_parameter(name).detach()
        torch.testing.assert_close(dense.matrix(found), weight, rtol=1e-8, atol=1e-11)
        module = expected.get_submodule(solved.path(name))
        module.weight = nn.Parameter(found)
        module.bias = nn.Parameter(carried + (0 if module.bias is None else module.bias))
    network.cut(keep, solved.survey.repair)
    assert mismatch(network.model, expected, solved.inputs) < 1e-9
    assert not (solved.case.uniform and network.plan.biases)
