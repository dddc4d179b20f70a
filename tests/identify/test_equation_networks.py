"""The networks, their curvature, their prior and their formulas, against float64 oracles."""

import numpy as np
import pytest
import sympy
import torch

from bayesnas.bayes.budget import keep_uncertain
from bayesnas.identify.equations.formulas import as_latex, as_text, expression
from bayesnas.identify.equations.monomials import Monomials
from bayesnas.identify.equations.networks import UNUSED, Jacobian, MathNets
from bayesnas.identify.equations.operations import KINDS
from bayesnas.identify.equations.prior import DependentPrior
from bayesnas.identify.equations.rows import Rows
from bayesnas.identify.equations.stencil import Grid
from bayesnas.identify.linear_algebra import irreplaceable_curvature

MONOMIALS = Monomials(["x", "y"], 2)


def uniform(*shape, seed=0):
    return 0.2 + torch.rand(
        shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64
    )


def random_networks(name, seed=0):
    """The second network has no second unit, and so fewer weights."""
    networks = MathNets(2, 2, len(MONOMIALS))
    networks.kinds[:] = KINDS[name]
    networks.free[:] = uniform(*networks.free.shape, seed=seed) > 0.6
    networks.free[:, 1::3, 1] = networks.free[:, 2::3, 0] = True
    networks.free[:, 3::3, {"sin": len(MONOMIALS), "hill": 1}.get(name, 0) :] = False
    networks.weight[:] = uniform(*networks.free.shape, seed=seed + 1) * networks.free
    networks.drop(torch.tensor([[False, False], [False, True]]))
    return networks


@pytest.mark.parametrize("name", KINDS)
def test_the_curvature_is_autograds_gauss_newton_matrix(name):
    networks, features = random_networks(name), MONOMIALS(uniform(2, 9))
    _, slopes = networks.evaluate(networks.weight, slice(None), features)
    ours = Jacobian(slopes, features, networks.free).gauss_newton()
    for index, free in enumerate(networks.free):

        def outputs(values, index=index, free=free):
            weight = networks.weight[index].masked_scatter(free, values)
            return networks.evaluate(weight[None], slice(index, index + 1), features)[0][0]

        jacobian = torch.autograd.functional.jacobian(outputs, networks.weight[index][free])
        padding = ours.shape[1] - jacobian.shape[1]
        expected = torch.nn.functional.pad(jacobian.T @ jacobian / 9, (0, padding, 0, padding))
        torch.testing.assert_close(ours[index], expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("lone_input", [False, True])
def test_the_printed_formula_computes_what_the_network_does(name, lone_input):
    networks, inputs = random_networks(name, seed=2), uniform(2, 9)
    if lone_input:
        networks.weight[:, 1::3, [0, 2, 3, 4, 5]] = 0
    formula = sympy.sympify(as_text(expression(networks, MONOMIALS)))
    values = sympy.lambdify(MONOMIALS.symbols, formula)(*inputs.numpy())
    np.testing.assert_allclose(values, networks(MONOMIALS(inputs))[0], rtol=1e-4)


def test_irreplaceable_curvature_is_the_schur_complement():
    root, precision = uniform(5, 8) * torch.logspace(-6, 6, 5)[:, None], uniform(5, seed=1)
    matrix = root @ root.T
    precision *= matrix.diagonal()
    (ours,) = irreplaceable_curvature(matrix[None], precision[None])
    for weight in range(5):
        rest = [other for other in range(5) if other != weight]
        inner, across = (matrix + precision.diag())[rest][:, rest], matrix[weight, rest]
        expected = matrix[weight, weight] - across @ torch.linalg.solve(inner, across)
        torch.testing.assert_close(ours[weight], expected, rtol=1e-8, atol=0)


def test_compressed_rows_keep_every_polynomials_error():
    networks, rows = MathNets(3, 0, 6), Rows(MONOMIALS(uniform(2, 50)), uniform(50, seed=1), 50)
    networks.weight[:] = uniform(3, 1, 6, seed=2)
    assert len(rows.compressed().targets) == 7
    torch.testing.assert_close(rows.compressed().errors(networks), rows.errors(networks))


@pytest.mark.parametrize(
    ("weak", "pinned", "stays"),
    [
        ([], False, True),
        ([1], False, False),
        ([2, 3], False, False),
        ([2], False, True),
        ([1], True, True),
    ],
)
def test_a_unit_needs_a_predecessor_and_a_successor(weak, pinned, stays):
    networks = MathNets(1, 1, 2)
    networks.kinds[:], networks.free[:], networks.weight[:] = KINDS["sin"], True, 1
    networks.free[0, 1, 1] = not pinned
    prior = DependentPrior(networks)
    prior.switch[:] = 10
    prior.switch[:8].view(4, 2)[weak] = 0.01
    prior.alive.copy_(keep_uncertain(prior))
    alive = prior.alive[:8].view(4, 2)
    assert alive[0].all()
    assert alive[1:].any() == stays
    networks.keep(alive[None])
    assert (networks.kinds != UNUSED).item() == networks.weight[0, 1:].any() == stays


@pytest.mark.parametrize("points", [3, 5, 7])
def test_a_stencil_differentiates_polynomials_within_each_snapshot(points):
    x = np.tile(np.linspace(1, 3, 11), 2)
    height, polynomial = np.repeat([1.0, -4], 11), np.polynomial.Polynomial(np.arange(points) + 1)
    grid = Grid.of("x", x, points)
    assert len(grid.inner) == 2 * (12 - points)
    for order, values in enumerate(grid.derivatives(height * polynomial(x)), 1):
        expected = height * polynomial.deriv(order)(x)
        np.testing.assert_allclose(values, expected[grid.inner], rtol=1e-7)


@pytest.mark.parametrize("name", ["I", "gamma", "lambda", "flow rate", "1/0", "it's", "é", "max"])
def test_a_columns_name_stays_a_name(name):
    formula = 2 * sympy.Symbol(name) ** 2 + sympy.sin(sympy.Symbol("x"))
    assert sympy.sympify(as_text(formula)) == formula


def test_latex_escapes_a_columns_name():
    latex = as_latex("u_t", sympy.Symbol(r"5% \input{a}"))
    assert latex == r"u_{t} = \text{5\% \textbackslash{}input\{a\}}"
