"""`identify_dynamics` on simulated systems, whose lags and noise are known."""

import numpy as np
import pytest
import torch

from bayesnas.errors import UserError
from bayesnas.identify import identify_dynamics
from bayesnas.identify.dynamics.records import split
from bayesnas.identify.dynamics.series import Series
from bayesnas.identify.dynamics.settings import Dynamics
from bayesnas.identify.dynamics.simulation import Simulator
from bayesnas.identify.dynamics.steppers import Lstm, Perceptron
from tools.benchmarks import dynamics as benchmark

NOISE = 0.05
FULL = {"restarts": 1, "horizon": 20}
QUICK = FULL | {"cycles": 5}


def system(rows=400, bend=lambda u: u, top=np.inf):
    """Two poles and a delay of two samples. `idle` has no effect."""
    u, idle, noise = np.random.default_rng(0).normal(size=(3, rows))
    y = np.zeros(rows)
    for t in range(2, rows):
        y[t] = 0.5 * y[t - 1] - 0.6 * y[t - 2] + bend(u[t - 2])
    return {"u": u, "idle": idle, "y": np.minimum(y + NOISE * noise, top)}


@pytest.fixture(scope="module")
def linear():
    return identify_dynamics(system(1000), ["u", "idle"], ["y"], hidden=[], test=0.5, **FULL)


def test_a_linear_system_gives_its_lags_and_honest_bands(linear):
    assert linear.lags == {"u": [2], "idle": [], "y": [1, 2]}
    assert 0.9 * NOISE < linear.rmse < 1.15 * NOISE
    assert 0.92 <= linear.tests["y"].coverage <= 0.98
    assert linear.tests["y"].rows == range(500, 1000)


def test_a_simulation_takes_new_inputs_and_is_less_sure_of_large_ones(linear):
    steps = [linear.model.simulate(np.full((60, 2), size), np.zeros(5)) for size in (0.1, 2)]
    assert steps[1].mean[-1] == pytest.approx(2 / (1 - 0.5 + 0.6), rel=0.02)
    assert steps[1].model_variance[-1] > steps[0].model_variance[-1] > 0
    with pytest.raises(UserError, match="5 rows of outputs to start from"):
        linear.model.simulate(np.zeros((60, 2)), np.zeros(4))
    with pytest.raises(UserError, match=r"must be \[samples, 2\]"):
        linear.model.simulate(np.zeros(60), np.zeros(5))


@pytest.mark.parametrize("options", [{}, {"model": "lstm", "hidden": [2]}], ids=["mlp", "lstm"])
def test_a_network_learns_what_a_linear_model_cannot(options):
    table = system(bend=lambda u: np.tanh(1.5 * u))
    result = identify_dynamics(table, ["u", "idle"], ["y"], lags=3, **FULL, **options)
    assert result.rmse < 2 * NOISE
    assert 2 in result.lags["u"] and len(result.lags["idle"]) <= 1


def test_the_test_rows_steer_nothing_and_a_seed_repeats():
    table, options = system(200), {"lags": 2, "hidden": [2], **QUICK, "cycles": 2}
    other = {**table, "y": np.concatenate([table["y"][:150], 9 - table["y"][150:]])}
    before = torch.get_rng_state()
    first, second = (identify_dynamics(t, ["u"], ["y"], **options) for t in (table, other))
    assert torch.get_rng_state().equal(before)
    np.testing.assert_array_equal(*(x.tests["y"].simulation.band for x in (first, second)))
    assert second.rmse > 5 > first.rmse


def test_outputs_of_any_scale_may_drive_each_other_without_inputs():
    time = np.arange(200)
    table = {"a": 1e4 * np.sin(time / 5) * 0.99**time, "b": 1e-3 * np.cos(time / 5) * 0.99**time}
    result = identify_dynamics(table, [], ["a", "b"], lags=1, hidden=[], **QUICK)
    assert result.tests["a"].rmse < 10 and result.tests["b"].rmse < 1e-6


def test_drift_recovers_the_response_under_a_wandering_disturbance():
    clean = system()
    walk = 0.1 * np.random.default_rng(1).normal(size=400).cumsum()
    table, errors = {**clean, "y": clean["y"] + walk}, {}
    for drift in False, True:
        result = identify_dynamics(table, ["u"], ["y"], lags=2, hidden=[], drift=drift, **QUICK)
        errors[drift] = np.std(result.tests["y"].simulation.mean - clean["y"][300:])
    assert errors[True] < 0.8 * errors[False]


def _series(table, lags=3, folds=4):
    records, _ = split(table, ["u"], ["y"], Dynamics(test=0))
    return Series(records, lags, folds)


def test_a_clipped_output_is_noticed_and_a_system_at_rest_is_not():
    assert _series(system(top=1)).saturated().flatten().tolist() == [False, True]
    step = np.repeat([0.0, 1.0], 100)
    assert not _series({"u": step, "y": np.cumsum(step)}).saturated().any()


@pytest.mark.parametrize("horizon", [1, 7, 500])
def test_no_training_run_touches_a_held_out_row(horizon):
    series = _series({"u": np.arange(100.0), "y": np.arange(100.0)})
    runs = series.training(horizon, 10_000)
    for fold, ((first, end),) in enumerate(series.held):
        real = runs.mask[fold, :, :, 0] > 0
        seen = torch.cat([runs.targets[fold][real], runs.start[fold][real.any(1)].flatten(0, 1)])
        rows = set(series.output_scale.restored(seen).round().flatten().tolist())
        assert not rows & set(range(first, end))
        assert len(rows) >= 100 - (end - first) - 3
    assert series.training(horizon, 20).mask.sum((1, 2)).max() <= 20


@pytest.mark.parametrize(
    "stepper", [Perceptron(7, [3, 2], 2, "tanh"), Lstm(7, 2, 2)], ids=["mlp", "lstm"]
)
def test_the_jacobian_of_a_simulation_is_autograds(stepper):
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(1, stepper.size, generator=random, dtype=torch.float64) / 2
    signals = torch.randn(3, 6, 3, generator=random, dtype=torch.float64)
    simulator = Simulator(stepper, 2, (torch.full([2], -1.0).double(), torch.ones(2).double()))
    inputs, start = signals[None, ..., :1], signals[None, :, :2, 1:]
    chosen = torch.randperm(stepper.size, generator=random)[None, :-3]
    outputs, found = simulator.with_jacobian(weight, inputs, start, chosen)
    assert 0 < (outputs.abs() == 1).sum() < outputs.numel()
    expected = torch.autograd.functional.jacobian(lambda w: simulator(w, inputs, start), weight)
    torch.testing.assert_close(found, expected[..., 0, chosen[0]], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"y": [1.0] * 400}, {}, "output y is constant"),
        ({"u": [0.0] * 399 + [np.nan]}, {}, "column u has no finite value in row 399"),
        ({"u": ["a"] * 400}, {}, "column u does not hold numbers"),
        ({"u": np.zeros(10)}, {}, "u has 10, y has 400"),
        ({}, {"lags": 100}, "y has 300 rows to train on, .* needs 325"),
        ({}, {"records": 2}, "records=2 needs as many columns"),
        ({}, {"test_outputs": ["idle"]}, "must name 1 and 1 columns"),
        ({}, {"test_inputs": ["v"], "test_outputs": ["idle"]}, "no column v"),
        ({}, {"hidden": [0]}, "has an empty layer"),
        ({}, {"model": "lstm", "hidden": []}, "lstm has one layer"),
        ({}, {"hidden": [10**5, 10**5]}, "too large to fit together"),
    ],
)
def test_bad_input_is_named(change, settings, message):
    with pytest.raises(UserError, match=message):
        identify_dynamics(system() | change, ["u"], ["y"], **settings)


def test_the_hair_dryer_has_its_delay(data_root):
    if not (data_root / "sysid").is_dir():
        pytest.skip("BAYESNAS_DATA has no sysid folder")
    table = benchmark.table_of(data_root / "sysid", "dryer")
    result = identify_dynamics(table, ["ue"], ["ye"], hidden=[], test=0, **FULL)
    assert result.lags["ue"][0] in (2, 3) and result.validation_rmse < 0.11
    assert result.rmse is None
