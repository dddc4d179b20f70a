"""Whether noisy states alone give the exact equations, beside PySINDy's weak form.

python -m tools.benchmarks.equations_states [SYSTEM ...] [--noise SHARE ...]
"""

import argparse
import sys
import time
import warnings
from collections import Counter
from importlib.util import find_spec
from itertools import product

import numpy as np

from bayesnas.identify import identify_equations
from tools.benchmarks.equations_systems import TUNED, UNSEEN, coefficient_error, measured_states
from tools.benchmarks.table import report

SEEDS = range(5)
SYSTEMS, NOISES = [*TUNED, *UNSEEN], (0.02, 0.08)
LEAST_EXACT, LIMIT = 4, 0.05
HALF_WIDTHS = (1 / 20, 1 / 50, 1 / 100)  # of PySINDy's windows; the first is its default
WINDOWS = 300
# PySINDy is handed the true degree, and sines and cosines only where the system has one.
DEGREES = {"van_der_pol": 3, "brusselator": 3, "lorenz": 2}
PERIODIC = ("pendulum", "washboard")


def exact(found, truth):
    return all(coefficient_error(found[output], truth[output]) <= LIMIT for output in truth)


def ours(name, noise):
    successes = 0
    for seed in SEEDS:
        table, inputs, truth = measured_states(name, seed, noise)
        found = identify_equations(table, inputs, time="t", seed=seed)
        successes += exact({output: equation.text for output, equation in found.items()}, truth)
    return successes


def peer(name, noise):
    """With the windows, threshold and ridge that turn out best against the truth."""
    import pysindy

    from tools.benchmarks.equations_peer import RIDGES, THRESHOLDS, formula

    successes = Counter()
    for seed, width in product(SEEDS, HALF_WIDTHS):
        table, inputs, truth = measured_states(name, seed, noise)
        times, states = table["t"], np.stack([table[state] for state in inputs], 1)
        library = pysindy.PolynomialLibrary(DEGREES.get(name, 1))
        library = library + pysindy.FourierLibrary(1) if name in PERIODIC else library
        np.random.seed(seed)  # it places the windows
        weak = pysindy.WeakPDELibrary(
            library, spatiotemporal_grid=times, K=WINDOWS, H_xt=width * times[-1]
        )
        with warnings.catch_warnings(action="ignore"):
            features = np.asarray(weak.fit_transform([states])[0])
            rates, terms = weak.convert_u_dot_integral(states), weak.get_feature_names(inputs)
            for threshold, ridge in product(THRESHOLDS, RIDGES):
                weights = pysindy.STLSQ(threshold, ridge).fit(features, rates).coef_
                if np.count_nonzero(weights) <= 4 * len(inputs):  # spares SymPy the hopeless
                    found = {x: formula(w, terms) for x, w in zip(truth, weights, strict=True)}
                    successes[width, threshold, ridge] += exact(found, truth)
    return max(successes.values(), default=0)


def run(device="cpu", names=SYSTEMS, noises=NOISES):
    """The networks are too small for any device but the CPU."""
    methods = {"BayesNAS": ours} | ({"PySINDy": peer} if find_spec("pysindy") else {})
    for name, (label, method) in product(names, methods.items()):
        start = time.process_time()
        counts = [method(name, noise) for noise in noises]
        yield {
            "system": name,
            "method": label,
            **{f"exact at {noise:.0%}": n for noise, n in zip(noises, counts, strict=True)},
            "CPU s a seed": (time.process_time() - start) / len(noises) / len(SEEDS),
        } | ({"ok": counts[0] >= LEAST_EXACT} if method is ours else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(SYSTEMS)}; else all")
    parser.add_argument("--noise", nargs="+", type=float, default=NOISES)
    given = parser.parse_args()
    if unknown := set(given.names) - set(SYSTEMS):
        parser.error(f"no system is named {', '.join(unknown)}")
    rows = run(names=given.names or SYSTEMS, noises=given.noise)
    return 0 if report(f"equations from states, {len(SEEDS)} seeds", rows, False) else 1


if __name__ == "__main__":
    sys.exit(main())
