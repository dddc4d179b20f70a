"""Systems with known equations, and the test of whether those came out."""

from dataclasses import dataclass

import numpy as np
import sympy

from bayesnas.identify.equations.examples import simulate, trajectory

LORENZ = {"dx": "10*y - 10*x", "dy": "28*x - x*z - y", "dz": "x*y - 8/3*z"}
EXAMPLES = {
    "lorenz": LORENZ,
    "noisy_lorenz": LORENZ,
    "lotka_volterra": {"dx": "1.3*x - 0.9*x*y", "dy": "0.8*x*y - 1.8*y"},
    "repressilator": {
        **{f"dm{n}": f"3.2/(1 + p{(n - 2) % 3 + 1}**2) - 0.31*m{n}" for n in (1, 2, 3)},
        **{f"dp{n}": f"1.51*m{n} - 0.51*p{n}" for n in (1, 2, 3)},
    },
    "fisher_kpp": {"u_t": "6.25*u_xx + u - u**2"},
}


@dataclass
class Ode:
    """The seed moves each coordinate of `start` by up to a fifth."""

    rates: dict[str, str]
    start: list[float]
    end: float
    rows: int = 1000

    def simulate(self, seed):
        states = [name.removeprefix("d") for name in self.rates]
        rates = sympy.lambdify(sympy.symbols(states), [*map(sympy.sympify, self.rates.values())])
        start = np.random.default_rng(seed).uniform(0.8, 1.2, len(states)) * self.start
        return trajectory(rates, " ".join(states), start, self.end, self.rows)


# Written down before the defaults were tuned, and first run after that. Do not tune on them.
UNSEEN = {
    "washboard": Ode({"dx": "v", "dv": "-0.35*v - 4.2*sin(2.7*x) + 0.6"}, [0.3, 5.0], 15),
    "brusselator": Ode({"dx": "1 - 4*x + x**2*y", "dy": "3*x - x**2*y"}, [1.0, 1.0], 20),
    "toda": Ode({"dx": "v", "dv": "1.5*exp(-0.8*x) - 1.5 - 0.1*v"}, [3.0, 1.0], 30),
}


# The search from states alone was tuned on these, with seeds from 10 on.
TUNED = {
    "van_der_pol": Ode({"dx": "v", "dv": "2*v - 2*x**2*v - x"}, [0.5, 0.5], 20),
    "pendulum": Ode({"dx": "v", "dv": "-0.2*v - 4*sin(x)"}, [2.4, 0.3], 20),
    "lorenz": Ode(LORENZ, [-8.0, 7.0, 27.0], 10, 2000),
}


def measured_states(name, seed, noise):
    """Columns with the time `t`, the states' names, and the true equation of each one's rate.

    `noise` is a share of each state's standard deviation.
    """
    system, random = (TUNED | UNSEEN)[name], np.random.default_rng([seed, 1])
    data = system.simulate(seed)
    table = {"t": np.linspace(0, system.end, system.rows)}
    for state in data.inputs:
        values = data.columns[state]
        table[state] = values + random.normal(0, noise * values.std(), len(values))
    return table, data.inputs, {f"{state}'": system.rates[f"d{state}"] for state in data.inputs}


def load(name, seed):
    """The data, and each output's true equation."""
    if name in UNSEEN:
        return UNSEEN[name].simulate(seed), UNSEEN[name].rates
    return simulate(name, seed), EXAMPLES[name]


def coefficient_error(found, true):
    """The largest relative error of any number, or infinity if the terms differ."""
    found, true = _terms(found), _terms(true)
    if found.keys() != true.keys():
        return float("inf")
    pairs = [pair for shape in true for pair in zip(found[shape], true[shape], strict=True)]
    return max((abs(ours / theirs - 1) for ours, theirs in pairs), default=0.0)


def _terms(formula):
    """Each term's shape, with the numbers in it."""
    terms = {}
    for term in sympy.Add.make_args(sympy.sympify(formula)):
        coefficient, rest = term.as_coeff_Mul()
        shape, numbers = _split(rest)
        while shape in terms:
            shape += "'"
        terms[shape] = [float(coefficient), *numbers]
    return terms


def _split(factor):
    if factor.is_Pow and factor.base.is_Symbol:
        return f"{factor.base}^{round(float(factor.exp))}", [float(factor.exp)]
    if factor.is_Mul:
        parts = sorted(map(_split, factor.args))
        return "*".join(shape for shape, _ in parts), [x for _, numbers in parts for x in numbers]
    if factor.is_Atom:
        return str(factor), []
    inner = sorted(_terms(factor.args[0]).items())
    shape = f"{factor.func.__name__}({'+'.join(shape for shape, _ in inner)})"
    return shape, [x for _, numbers in inner for x in numbers]
