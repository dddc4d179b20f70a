"""PySINDy on the same rows, with its library and threshold chosen on the same held-out rows.

It is handed the stencil's derivatives. Where no input is negative it may also use Hill functions
with the constant 1 and the exponents 1 to 4, among which is the repressilator's.
"""

import math
import warnings
from itertools import product

import numpy as np
import pysindy
import sympy

from bayesnas.identify.equations.problem import Problem
from bayesnas.identify.equations.rows import split
from bayesnas.identify.equations.settings import Equations
from bayesnas.identify.settings import TableSource

THRESHOLDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.5)
RIDGES = (0.05, 1e-8)  # its default, and next to none


def _hill(exponent):
    """PySINDy counts a function's arguments, so the exponent cannot be one."""
    return lambda x: 1 / (1 + x**exponent)


def libraries(nonnegative):
    hill = pysindy.CustomLibrary(
        [_hill(n) for n in range(1, 5)],
        [lambda x, n=n: f"1/(1+{x}**{n})" for n in range(1, 5)],
    )
    for degree in (1, 2, 3):
        yield pysindy.PolynomialLibrary(degree)
        yield pysindy.PolynomialLibrary(degree) + pysindy.FourierLibrary(3)
        if nonnegative:
            yield pysindy.PolynomialLibrary(degree) + hill


def identify(data, seed):
    problem = Problem.of(data.columns, data.inputs, data.outputs, Equations(space=data.space))
    names = [symbol.name for symbol in problem.monomials.symbols]
    inputs = problem.features[1 : 1 + len(names)].T.numpy()
    train, held_out = (rows.numpy() for rows in split(len(inputs), TableSource.validation, seed))
    best = dict.fromkeys(data.outputs, (math.inf, [], []))
    targets = np.stack([values.numpy() for values in problem.targets.values()], 1)
    least = (Equations.tolerance * targets[train].std(0)) ** 2
    for library in libraries(inputs.min() >= 0):
        features = np.asarray(library.fit_transform(inputs))
        terms = library.get_feature_names(names)
        for threshold, ridge in product(THRESHOLDS, RIDGES):
            with warnings.catch_warnings(action="ignore"):
                fit = pysindy.STLSQ(threshold, ridge).fit(features[train], targets[train])
            errors = np.square(features[held_out] @ fit.coef_.T - targets[held_out]).mean(0)
            scores = len(held_out) * np.log(errors.clip(min=least))
            scores += math.log(len(held_out)) * np.count_nonzero(fit.coef_, axis=1)
            for output, score, weights in zip(data.outputs, scores, fit.coef_, strict=True):
                if score < best[output][0]:
                    best[output] = score, weights, terms
    return {output: formula(weights, terms) for output, (_, weights, terms) in best.items()}


def formula(weights, terms):
    pairs = zip(weights, terms, strict=True)
    return str(sum(w * sympy.sympify(term.replace(" ", "*")) for w, term in pairs if w))
