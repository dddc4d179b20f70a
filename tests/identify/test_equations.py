"""Equations come out, from Python and from the command line."""

import json
import math
import re

import numpy as np
import pandas as pd
import pytest
import sympy
import torch

from bayesnas.engine.observer import Observer
from bayesnas.errors import Stopped, UserError
from bayesnas.identify import identify_equations, simulate
from bayesnas.identify.equations import command as equations_command
from bayesnas.identify.equations.rows import split
from tests.commands.cli import command, python, refusal
from tools.benchmarks.equations_systems import coefficient_error, load

X, Y = np.random.default_rng(0).uniform(-2, 2, (2, 200))


def find(f, x=X, y=Y, **settings):
    return identify_equations({"x": x, "y": y, "f": f}, ["x", "y"], ["f"], **settings)["f"]


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("lorenz", ["dx", "dy", "dz"]),
        ("lotka_volterra", ["dx", "dy"]),
        ("repressilator", ["dm1", "dp1"]),
        ("fisher_kpp", ["u_t"]),
    ],
)
def test_a_system_comes_out_with_default_settings(name, outputs):
    data, truth = load(name, 0)
    found = identify_equations(data.columns, data.inputs, outputs, space=data.space)
    for output in outputs:
        assert coefficient_error(found[output].text, truth[output]) < 1e-4
    if data.space:
        assert found["u_t"].stencils["u"] == pytest.approx([6.25, -12.5, 6.25])


def test_noise_adds_no_term_to_lorenz():
    data, truth = load("noisy_lorenz", 0)
    found = identify_equations(data.columns, data.inputs, ["dy"], rounds=1, restarts=6)["dy"]
    assert coefficient_error(found.text, truth["dy"]) < 0.05
    assert found.error == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize(
    ("truth", "values"),
    [
        ("3*exp(-1.5*x**2) + y", 3 * np.exp(-1.5 * X**2) + Y),
        ("2*log(x + 3.5) + 0.3*y", 2 * np.log(X + 3.5) + 0.3 * Y),
        ("y*sin(3.1*x) + 0.7*cos(4.5*y)", Y * np.sin(3.1 * X) + 0.7 * np.cos(4.5 * Y)),
        ("3.3", 0 * X + 3.3),
    ],
    ids=["exp", "log", "two units", "constant"],
)
def test_each_operation_is_found(truth, values):
    assert coefficient_error(find(values).text, truth) < 1e-4


def test_the_units_of_the_data_do_not_matter():
    found = find(1e9 * np.sin(3 * X) + 1e8 * Y, x=1e-6 * X, y=1e4 * Y)
    assert coefficient_error(found.text, "1e9*sin(3e6*x) + 1e4*y") < 1e-4


@pytest.mark.parametrize(
    ("middle", "reach", "law", "settings"),
    [
        (2010, 10, "0.5*(x - 2010)**2 + 3", {"operations": []}),
        (1.7e9, 1800, "(x - 1700000000)/1800 + y", {"operations": []}),
        (300, 5, "0.1*(x - 301.3)**2 + 0.01*(x - 301.3)**3", {"operations": []}),
        (2010, 2, "sin(3.1*(x - 2010))", {"operations": ["sin"], "units": 1, "rounds": 1}),
        (30, 10, "(x - 30.123456)**3/7", {"operations": []}),
    ],
    ids=["years", "unix time", "kelvin", "a season", "terms that cancel"],
)
def test_the_printed_formula_is_accurate_and_has_the_reported_error(middle, reach, law, settings):
    x, (_, held_out) = middle + reach * X / 2, split(200, 0.2, 0)
    f = sympy.lambdify("x,y", sympy.sympify(law))(x, Y)
    found = find(f, x=x, **settings)
    errors = sympy.lambdify("x,y", sympy.sympify(found.text))(x, Y) - f
    assert np.sqrt(np.mean(errors[held_out] ** 2)) == pytest.approx(found.error, 1e-3, 1e-12)
    assert abs(errors).max() < 1e-4 * f.std()


def test_an_input_far_from_zero_is_shifted_only_if_that_is_shorter():
    x = 300 + X
    assert find(0.287 * x * Y, x=x, operations=[]).text == "0.287*x*y"
    assert find(2 * (x - 300) ** 2, x=x, operations=[]).text == "2*(x - 300)**2"


@pytest.mark.parametrize("column", ["f", "x"])
@pytest.mark.parametrize("noise", [0, 0.02])
def test_outliers_are_left_out_and_listed(column, noise):
    table = {"x": X.copy(), "f": 2 * X + Y + np.random.default_rng(1).normal(0, noise, 200)}
    train, held_out = split(200, 0.2, 0)
    rows = sorted([int(train[0]), int(train[1]), int(held_out[0])])
    table[column][rows] = 9999, -40, 999
    found = find(**table, operations=[])
    assert coefficient_error(found.text, "2*x + y") < 0.005
    assert found.outliers == [row + 1 for row in rows]
    assert found.error == pytest.approx(noise, rel=0.3, abs=1e-9)


def test_an_outlier_smaller_than_the_signal_is_found_by_the_equation():
    f = np.sin(4 * X) + 0.8 * (np.arange(200) == split(200, 0.2, 0)[0][0].item())
    found = find(f, operations=["sin"], units=1, rounds=1)
    assert found.text == "sin(4*x)" and len(found.outliers) == 1


def test_a_steep_tail_and_noise_that_grows_are_no_outliers():
    found = find(np.exp(6 * X), operations=["exp"], units=1, rounds=1)
    assert found.text == "exp(6*x)" and not found.outliers
    noisy = X**3 * np.random.default_rng(1).normal(1, 0.05, 200)
    assert not find(noisy, operations=[]).outliers


def test_a_fit_that_an_outlier_ruins_is_not_called_good():
    f = 2 * X + Y
    f[split(200, 0.2, 0)[0][0]] = 9999
    found = find(f, operations=[], outliers=False)
    assert found.unexplained > 0.9 and not found.outliers


def test_noise_alone_gives_no_term():
    assert find(np.random.default_rng(1).normal(size=200), rounds=1, restarts=6).text == "0"
    assert find(0 * X).text == "0"


def test_the_tolerance_drops_small_terms():
    f = X * Y + 0.003 * X**3
    assert coefficient_error(find(f, operations=[]).text, "x*y + 0.003*x**3") < 1e-4
    assert coefficient_error(find(f, operations=[], tolerance=0.02).text, "x*y") < 0.01


def test_held_out_rows_are_never_fitted():
    f, (_, held_out) = 2 * X * Y, split(200, 0.2, 0)
    f[held_out] *= 1.005
    found = find(f, operations=[])
    assert found.text == "2*x*y"
    assert found.error > 0.005


def test_a_call_repeats_itself_and_leaves_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    f, state = np.tanh(2 * X), torch.get_rng_state()
    first, again, other = (find(f, restarts=4, rounds=1, cycles=3, seed=n) for n in (1, 1, 2))
    assert first == again != other
    assert torch.get_rng_state().equal(state)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"f": np.where(np.arange(200) == 6, np.nan, X)}, "Row 7 of f is nan"),
        ({"f": X[:50]}, "f has 50 rows, and x has 200"),
        ({"f": X.astype(str)}, "f is not a vector of real numbers"),
        ({"f": X[:9], "x": X[:9], "y": Y[:9]}, "9 usable rows"),
        ({"y": 0 * Y}, "y never changes"),
        ({"y": 1e200 * Y}, "rescale"),
        ({"model": "hill"}, "x goes below 0"),
        ({"operations": ["tan"]}, "has no tan"),
        ({"space": "x", "x": -np.arange(200.0)}, "x must rise"),
        ({"space": "x", "x": np.arange(200.0) ** 2}, "an even grid"),
        ({"space": "z"}, "no column z"),
    ],
)
def test_bad_input_is_named(changes, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        find(**{"f": X} | changes)


def test_too_many_terms_are_refused():
    names = [f"x{n}" for n in range(13)]
    with pytest.raises(UserError, match="13 inputs make 560 terms"):
        identify_equations(dict.fromkeys([*names, "f"], X), names, ["f"])


def test_the_judge_of_equations_tells_terms_and_numbers_apart():
    assert coefficient_error("2*sin(3.03*x)", "2*sin(3*x)") == pytest.approx(0.01)
    assert coefficient_error("1/(1 + x**2.1)", "1/(1 + x**2)") == pytest.approx(0.05)
    for other in ["2*cos(3*x)", "2*sin(3*y)", "2*sin(3*x) + 1e-9*x", "2*x*sin(3*x)"]:
        assert coefficient_error(other, "2*sin(3*x)") == math.inf


def test_the_command_reads_a_spreadsheets_file_and_reports(tmp_path, capsys):
    file, out = tmp_path / "data (1).csv", tmp_path / "run"
    frame = pd.DataFrame(simulate("lotka_volterra").columns).rename(columns={"y": "<b>$"})
    frame.to_csv(file, sep=";", decimal=",", index=False, encoding="utf-8-sig")
    line = [f"dataset.path={file}", "inputs=[x,'<b>$']", "outputs=[dx]", f"out={out}"]
    assert command("identify", *line) == 0
    result = json.loads((out / "result.json").read_text())
    assert result["equations"] == {"dx": "-0.9*Symbol('<b>$')*x + 1.3*x"}
    assert result["latex"]["dx"] in capsys.readouterr().out
    page = (out / "report.html").read_text()
    assert "variances over time" in page and "error against size" in page and "<b>" not in page

    assert command("identify", *line) == 0
    assert "is finished" in capsys.readouterr().out
    frame[1:].to_csv(file, index=False)
    assert "a different run" in refusal(capsys, "identify", *line)


def test_a_fit_stops_on_request(tmp_path, monkeypatch):
    def stopping(folder, hardware, work, *_):
        observer = Observer()
        observer.stop_requested = True
        with pytest.raises(Stopped):
            work(observer)
        raise Stopped

    monkeypatch.setattr(equations_command, "execute", stopping)
    assert command("identify", "dataset.name=lorenz", f"out={tmp_path}") == 130


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Set dataset.path="),
        ("dataset.name=lorentz", "use one of lorenz"),
        ("dataset.path=none.csv", "Name the columns"),
        ("dataset.path=none.csv inputs=[x] outputs=[y]", "is not a file"),
        ("dataset.name=lorenz inputs=[x,w]", "no column w"),
        ("dataset.name=lorenz inputs=[x] outputs=[x]", "named twice"),
        ("equations.stencil=4", "no middle"),
    ],
)
def test_the_command_refuses_in_one_line(arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(capsys, "identify", *arguments.split())
    assert not list(tmp_path.iterdir())


def test_a_mistake_shows_without_loading_torch():
    ended = python("-X", "importtime", "-m", "bayesnas.identify", "equations.degree=0")
    assert "equations.degree=0 is out of range" in ended.stderr
    assert not re.search(r"\| +torch$", ended.stderr, re.MULTILINE)
