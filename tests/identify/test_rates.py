"""Equations for rates come out of the states alone."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import sympy

from bayesnas.errors import UserError
from bayesnas.identify import identify_equations
from bayesnas.identify.equations.integration import integrate
from bayesnas.identify.equations.rates import RateProblem
from bayesnas.identify.equations.settings import Equations
from tests.commands.cli import command, refusal
from tools.benchmarks.equations_systems import coefficient_error, measured_states

TIMES = np.linspace(0, 20, 400)
SPRING = {"x'": "v", "v'": "-4.01*x - 0.2*v"}


def spring(times=TIMES, size=1.0, noise=0.01, seed=0):
    state = size * np.exp((-0.1 + 2j) * times)
    errors = np.random.default_rng(seed).normal(0, noise, (2, len(times)))
    return {"t": times, "x": state.real + errors[0], "v": ((-0.1 + 2j) * state).real + errors[1]}


def find(table, inputs=("x", "v"), outputs=(), **settings):
    return identify_equations(table, inputs, outputs, **{"time": "t", "operations": []} | settings)


def worst(found, truth):
    return max(coefficient_error(equation.text, truth[name]) for name, equation in found.items())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("van_der_pol", {}),
        ("lorenz", {}),
        ("pendulum", {"operations": ["sin"], "units": 1, "rounds": 1, "restarts": 8}),
    ],
)
def test_noisy_states_give_the_exact_terms(name, settings):
    table, inputs, truth = measured_states(name, 10, 0.02)
    found = find(table, inputs, **settings)
    assert found.keys() == truth.keys() and worst(found, truth) < 0.05


def test_exact_states_give_exact_numbers_whatever_the_clock():
    table = spring(noise=0) | {"t": 1.7e9 + 1000 * TIMES}
    assert worst(find(table), {"x'": "0.001*v", "v'": "-0.00401*x - 0.0002*v"}) < 1e-5


def test_uneven_samples_of_several_trajectories_with_a_gap_and_a_spike():
    times = np.sort(np.random.default_rng(0).uniform(0, 10, (3, 200)))
    parts = [spring(times[n], size, seed=n) for n, size in enumerate([1, -2j, 1 + 1j])]
    parts[2]["t"] = times[2] + 50
    table = pd.concat(map(pd.DataFrame, parts), ignore_index=True)
    table.loc[250, "x"] = 9999
    found = find(table)
    assert worst(found, SPRING) < 0.05 and found["x'"].outliers == [251]


def test_an_input_may_drive_the_others():
    table = {"t": TIMES, "u": np.cos(TIMES), "x": np.cos(TIMES) + np.sin(TIMES) + np.exp(-TIMES)}
    assert worst(find(table, ["x", "u"], ["x'"]), {"x'": "2*u - x"}) < 1e-4


@pytest.mark.parametrize("rate", ["x**2 + 1", "log(-x)"])
def test_a_simulation_ends_where_its_equation_breaks_down(rate):
    problem = RateProblem(spring(), ["x", "v"], [], "t", Equations())
    table = integrate({"x": sympy.sympify(rate)}, problem.inputs, problem.trajectories)
    early = table[table.time < 0.5]
    assert len(table) == len(TIMES) and table.simulated[table.time > 1].isna().all()
    if rate == "x**2 + 1":
        np.testing.assert_allclose(early.simulated, np.tan(early.time + np.pi / 4), rtol=0.1)


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [
        ({"t": TIMES.round()}, {}, "Rows 1 and 2 have the same t"),
        ({"t": -TIMES}, {}, "sort the rows by trajectory, then by t"),
        (spring(TIMES[:30]), {}, "30 rows are too few"),
        (spring(TIMES[:1]), {}, "t must rise"),
        ({"t": np.tile(TIMES[:200], 2), "v": np.repeat([1, 2], 200)}, {}, "v is constant in each"),
        ({}, {"outputs": ["dx"]}, "list some of x', v'"),
        ({}, {"inputs": ["x", "t"]}, "t is the time"),
        ({}, {"time": "s"}, "no column s"),
        ({}, {"space": "x"}, "ordinary differential equations"),
    ],
)
def test_bad_input_is_named(changes, settings, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        find(spring() | changes, **settings)


def test_the_command_simulates_the_equations_beside_the_data(tmp_path, capsys):
    pd.DataFrame(spring()).to_csv(tmp_path / "spring.csv", index=False)
    line = [f"dataset.path={tmp_path / 'spring.csv'}", "inputs=[x,v]", "time=t"]
    assert "task=equations" in refusal(capsys, "identify", *line, "task=dynamics")
    assert command("identify", *line, "equations.operations=[]", f"out={tmp_path / 'run'}") == 0
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert all(coefficient_error(result["equations"][x], SPRING[x]) < 0.05 for x in SPRING)
    assert result["latex"]["x'"].startswith("x' = ") and "held_out_rmse" not in result
    table = pd.read_csv(tmp_path / "run/simulation.csv").query("output == 'x'")
    np.testing.assert_allclose(table.simulated, spring(noise=0)["x"], atol=0.03)
    assert '<img alt="the equations beside the data"' in (tmp_path / "run/report.html").read_text()
