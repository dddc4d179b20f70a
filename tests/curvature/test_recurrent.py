"""Recurrent layers against autograd, in float64."""

import pytest
import torch
from torch import Tensor, nn
from torch.autograd.functional import jacobian
from torch.nn import functional as F

from bayesnas.curvature import Gate, gate_curvature, hessian_diagonal
from bayesnas.errors import UserError
from tests.curvature.networks import Net, randomised, takes_the_batch_at_once
from tests.curvature.test_estimators import SIGMA, assert_same, batches_of, gauss_newton

STEPS = 3
LAYERS = {
    "rnn": lambda **options: nn.RNN(2, 3, **options),
    "relu rnn": lambda **options: nn.RNN(2, 3, nonlinearity="relu", **options),
    "gru": lambda **options: nn.GRU(2, 3, **options),
    "lstm": lambda **options: nn.LSTM(2, 3, **options),
}
OPTIONS = {
    "plain": {},
    "stacked both ways": {"num_layers": 2, "bidirectional": True, "batch_first": True},
    "without bias": {"num_layers": 2, "bias": False, "dropout": 0.5},
}


def _all_results(m: Net, x: Tensor) -> Tensor:
    x = m.stem(x) * m.gate()[:, None]
    outputs, last = m.layer(x if m.layer.batch_first else x.transpose(0, 1))
    outputs = outputs if m.layer.batch_first else outputs.transpose(0, 1)
    last = last if isinstance(last, tuple) else [last]
    return m.head(torch.cat([outputs.flatten(1), *(part.sum(0) for part in last)], 1))


def classifier(kind: str, **options) -> tuple[nn.Module, Tensor]:
    layer = LAYERS[kind](**options)
    features = 3 * (STEPS * (1 + layer.bidirectional) + 1 + (kind == "lstm"))
    parts = {"stem": nn.Linear(2, 2), "gate": Gate(2), "head": nn.Linear(features, 3)}
    return randomised(Net(_all_results, layer=layer, **parts), STEPS, 2)


class Truncated(nn.Module):
    """A one-layer `layer` whose every output is computed anew from a detached earlier state."""

    batch_first = False

    def __init__(self, layer: nn.RNNBase, horizon: int) -> None:
        super().__init__()
        self.inner, self.horizon = layer, horizon

    def forward(self, x: Tensor):
        outputs = []
        for end in range(1, len(x) + 1):
            start = max(0, end - self.horizon)
            with torch.no_grad():
                state = self.inner(x[:start])[1] if start else None
            window, last = self.inner(x[start:end], state)
            outputs.append(window[-1])
        return torch.stack(outputs), last


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("rnn", "stacked both ways"),
        ("relu rnn", "plain"),
        ("gru", "without bias"),
        ("lstm", "stacked both ways"),
    ],
)
def test_exact_is_gauss_newton(kind, options):
    model, inputs = classifier(kind, **OPTIONS[options])
    expected = gauss_newton(model, inputs, "cross_entropy")
    assert_same(hessian_diagonal(model, batches_of(inputs, 3), method="exact"), expected)
    for horizon in None, STEPS:
        gates = gate_curvature(model, batches_of(inputs, 3), method="exact", horizon=horizon)
        assert_same(gates["gate.weight"], expected["gate.weight"])


@pytest.mark.parametrize(("kind", "horizon"), [("rnn", 1), ("gru", 2), ("lstm", 2)])
def test_a_horizon_truncates_every_output(kind, horizon):
    model, inputs = classifier(kind)
    whole = gauss_newton(model, inputs, "cross_entropy")
    found, gates = (
        measure(model, [(inputs, None)], method="exact", horizon=horizon)
        for measure in (hessian_diagonal, gate_curvature)
    )
    model.layer = Truncated(model.layer, horizon)
    truncated = gauss_newton(model, inputs, "cross_entropy")
    expected = {name.replace("inner.", ""): value for name, value in truncated.items()}
    assert_same(found, expected)
    assert_same(gates["gate.weight"], expected["gate.weight"])
    assert not found["layer.weight_ih_l0"].allclose(whole["layer.weight_ih_l0"])


def test_factored_is_unbiased_and_takes_the_batch_at_once():
    model, inputs = classifier("lstm", bidirectional=True)
    assert takes_the_batch_at_once(model, inputs)
    draws = [(inputs.repeat(400, 1, 1), None)] * 10
    found = hessian_diagonal(model, draws, generator=torch.Generator().manual_seed(0))
    expected = gauss_newton(model, inputs, "cross_entropy")
    torch.testing.assert_close(found, expected, rtol=0.06, atol=1e-12)


def _step(kind: str, driven: Tensor, fed_back: Tensor, state: Tensor) -> Tensor:
    """PyTorch's own cell, with `fed_back` as its recurrent bias."""
    weights = torch.eye(len(driven)).double(), torch.zeros(len(driven), 3).double()
    rest = *weights, torch.zeros_like(driven), fed_back
    if kind == "lstm":
        return torch.cat(torch.lstm_cell(driven[None], state[None].chunk(2, 1), *rest), 1)[0]
    cell = torch.gru_cell if kind == "gru" else torch.rnn_tanh_cell
    return cell(driven[None], state[None], *rest)[0]


@pytest.mark.parametrize(("kind", "horizon"), [("rnn", 2), ("gru", None), ("lstm", None)])
def test_diagonal_squares_the_jacobian_of_each_step(kind, horizon):
    layer = LAYERS[kind](batch_first=True)
    model, inputs = randomised(Net(lambda m, x: m.layer(x)[0], layer=layer), STEPS, 2)
    w_ih, w_hh, b_ih, b_hh = (weight.detach() for weight in layer.parameters())
    expected = [torch.zeros_like(weight) for weight in layer.parameters()]
    states, slopes = [torch.zeros(6 if kind == "lstm" else 3).double()], []
    for x in inputs[0]:
        operands = F.linear(x, w_ih, b_ih), F.linear(states[-1][:3], w_hh, b_hh), states[-1]
        slopes.append(jacobian(lambda *args: _step(kind, *args), operands))
        states.append(_step(kind, *operands))
    for output in range(STEPS):
        h = F.pad(torch.ones(3).double() / SIGMA**2, (0, len(states[0]) - 3))
        for time in range(output, -1, -1)[:horizon]:
            driven, fed_back, h = (h @ slope.square() for slope in slopes[time])
            h[:3] += fed_back @ w_hh.square()
            terms = driven.outer(inputs[0, time] ** 2), fed_back.outer(states[time][:3] ** 2)
            for total, term in zip(expected, [*terms, driven, fed_back], strict=True):
                total += term
    batches = [(inputs[[0, 0]], None)]
    found = hessian_diagonal(model, batches, "mse", "diagonal", sigma=SIGMA, horizon=horizon)
    assert_same(list(found.values()), expected)


def _with_first_states(m: Net, x: Tensor) -> Tensor:
    learned = m.first.expand(-1, len(x), -1).contiguous()
    _, summary = m.encoder(x, learned)
    return m.decoder(x, (summary, summary.tanh()))[0].sum(1)


def test_first_states_may_be_learned_or_computed():
    layers = {"encoder": nn.GRU(2, 3, batch_first=True), "decoder": nn.LSTM(2, 3, batch_first=True)}
    model, inputs = randomised(Net(_with_first_states, first=(1, 1, 3), **layers), STEPS, 2)
    found = hessian_diagonal(model, [(inputs, None)], method="exact")
    assert_same(found, gauss_newton(model, inputs, "cross_entropy"))


@pytest.mark.parametrize("method", ["diagonal", "factored"])
def test_gates_get_the_same_by_either_function_in_float32(method):
    model, inputs = classifier("lstm", bidirectional=True)
    gates, everything = (
        measure(
            model.float(),
            [(inputs.float(), None)],
            method=method,
            generator=torch.Generator().manual_seed(1),
        )
        for measure in (gate_curvature, hessian_diagonal)
    )
    assert gates["gate.weight"].all()
    torch.testing.assert_close(gates["gate.weight"], everything["gate.weight"], rtol=1e-4, atol=0)


@pytest.mark.parametrize("measure", [hessian_diagonal, gate_curvature])
def test_a_horizon_that_cannot_apply_is_refused(measure):
    model, inputs = randomised(Net(lambda m, x: x * m.gate(), gate=Gate(2)), 2)
    with pytest.raises(UserError, match="the model calls none"):
        measure(model, [(inputs, None)], horizon=2)
    with pytest.raises(UserError, match="at least 1, not 0"):
        measure(model, [(inputs, None)], horizon=0)


def test_projections_are_named():
    layer = nn.LSTM(2, 3, proj_size=2, batch_first=True)
    model, inputs = randomised(Net(lambda m, x: m.layer(x)[0][:, -1], layer=layer), STEPS, 2)
    with pytest.raises(UserError, match="no curvature rule for operator 'lstm' in layer 'layer'"):
        hessian_diagonal(model, [(inputs, None)])
