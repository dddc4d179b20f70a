"""Systems that the package simulates. The seed moves their initial state, and draws any noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.integrate import odeint

from bayesnas.errors import UserError

Rates = Callable[..., Sequence[np.ndarray] | np.ndarray]


@dataclass
class Example:
    columns: dict[str, np.ndarray]
    inputs: list[str]
    outputs: list[str]
    space: str | None = None


def trajectory(rates: Rates, names: str, start: np.ndarray, end: float, rows: int) -> Example:
    """The states `names` of an ODE at even times, and their rates, named with a `d` in front."""
    states = odeint(lambda state, _: rates(*state), start, np.linspace(0, end, rows)).T
    inputs = names.split()
    outputs = [f"d{name}" for name in inputs]
    return Example(
        dict(zip(inputs + outputs, [*states, *rates(*states)], strict=True)), inputs, outputs
    )


def _lorenz(random: np.random.Generator, end: float = 20, rows: int = 2000) -> Example:
    def rates(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> list[np.ndarray]:
        return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]

    return trajectory(rates, "x y z", random.normal([-8, 7, 27]), end, rows)


def _noisy_lorenz(random: np.random.Generator) -> Example:
    """Under this noise it takes tens of thousands of rows to fix the coefficient of `y` to 5%."""
    example = _lorenz(random, end=100, rows=100_000)
    for name in example.outputs:
        example.columns[name] += random.normal(0, 10, len(example.columns[name]))
    return example


def _lotka_volterra(random: np.random.Generator) -> Example:
    def rates(x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        return [1.3 * x - 0.9 * x * y, 0.8 * x * y - 1.8 * y]

    return trajectory(rates, "x y", random.uniform(0.8, 1.2, 2) * [0.442, 4.628], 10, 300)


def _repressilator(random: np.random.Generator) -> Example:
    def rates(*state: np.ndarray) -> np.ndarray:
        rna, protein = np.array(state[:3]), np.array(state[3:])
        made = 3.2 / (1 + np.roll(protein, 1, 0) ** 2)
        return np.concatenate([made - 0.31 * rna, 1.51 * rna - 0.51 * protein])

    return trajectory(rates, "m1 m2 m3 p1 p2 p3", random.uniform(0, 5, 6), 200, 200)


def _fisher_kpp(random: np.random.Generator) -> Example:
    """11 snapshots of a bump that spreads around a ring of 26 points, one unit apart."""

    def rate(u: np.ndarray, _: float = 0) -> np.ndarray:
        return 6.25 * (np.roll(u, 1, -1) - 2 * u + np.roll(u, -1, -1)) + u * (1 - u)

    x, t = np.arange(26.0), np.linspace(0, 5, 11)
    bump = random.uniform(0.7, 1) * np.exp(-(((x - random.uniform(10, 15)) / 3) ** 2))
    u = odeint(rate, bump, t)
    columns = {"t": t.repeat(len(x)), "x": np.tile(x, len(t)), "u": u.ravel()}
    return Example(columns | {"u_t": rate(u).ravel()}, ["u"], ["u_t"], space="x")


EXAMPLES = {
    "lorenz": _lorenz,
    "noisy_lorenz": _noisy_lorenz,
    "lotka_volterra": _lotka_volterra,
    "repressilator": _repressilator,
    "fisher_kpp": _fisher_kpp,
}


def simulate(name: str, seed: int = 0) -> Example:
    if name not in EXAMPLES:
        raise UserError(f"dataset.name={name} is unknown: use one of {', '.join(EXAMPLES)}.")
    return EXAMPLES[name](np.random.default_rng(seed))
