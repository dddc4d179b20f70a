"""The estimators against autograd's dense Gauss-Newton matrix."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.autograd.functional import hessian
from torch.nn import functional as F

from bayesnas.curvature import factored, gate_curvature, hessian_diagonal
from bayesnas.task.likelihoods import Bernoulli, Categorical, Gaussian
from tests.curvature.networks import NETWORKS, Net, chain, randomised, takes_the_batch_at_once

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
SIGMA = 0.5
LOSSES = {"cross_entropy": Categorical(), "mse": Gaussian(SIGMA), "bce": Bernoulli()}


def output_hessian(outputs: Tensor, loss: str) -> Tensor:
    """The dense Hessian of one sample's loss, from PyTorch's own losses."""
    labels = torch.zeros_like(outputs[:, 0], dtype=torch.long)
    losses = {
        "cross_entropy": lambda f: F.cross_entropy(f, labels, reduction="sum"),
        "mse": lambda f: f.square().sum() / (2 * SIGMA**2),
        "bce": lambda f: F.binary_cross_entropy_with_logits(f, f.detach() * 0, reduction="sum"),
    }
    return hessian(losses[loss], outputs).view(outputs.numel(), -1)


def gauss_newton(model: nn.Module, inputs: Tensor, loss: str) -> dict[str, Tensor]:
    parameters = dict(model.named_parameters())
    totals = {name: torch.zeros_like(value) for name, value in parameters.items()}
    for sample in inputs.split(1):
        outputs = model(sample)
        middle = output_hessian(outputs.detach(), loss)
        rows = [
            torch.autograd.grad(
                output, parameters.values(), retain_graph=True, materialize_grads=True
            )
            for output in outputs.flatten()
        ]
        for total, block in zip(
            totals.values(), map(torch.stack, zip(*rows, strict=True)), strict=True
        ):
            total += torch.einsum("i...,ij,j...->...", block, middle, block) / len(inputs)
    return totals


def batches_of(inputs: Tensor, sizes: int | list[int]) -> list[tuple[Tensor, None]]:
    return [(part, None) for part in inputs.split(sizes)]


def assert_same(found: object, expected: object) -> None:
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("name", NETWORKS)
def test_exact_is_gauss_newton(name):
    model, inputs = NETWORKS[name]()
    found = hessian_diagonal(model, batches_of(inputs, 3), method="exact")
    assert_same(found, gauss_newton(model, inputs, "cross_entropy"))


@pytest.mark.parametrize("name", ["transformer", "tied weights"])
def test_samples_may_be_squared_one_at_a_time(name, monkeypatch):
    monkeypatch.setattr(factored, "_GRADIENT_BUDGET", 1)
    model, inputs = NETWORKS[name]()
    found = hessian_diagonal(model, batches_of(inputs, 4), "mse", "exact", sigma=SIGMA)
    assert_same(found, gauss_newton(model, inputs, "mse"))


@pytest.mark.parametrize(
    "name", ["transformer", "supernet", "residual, in place", "conv1d", "products"]
)
def test_usual_layers_need_no_pass_per_sample(name):
    assert takes_the_batch_at_once(*NETWORKS[name]())


MOVES = {
    "time first": (
        lambda x: x.transpose(0, 1).flatten(0, 1),
        lambda x: x.view(4, -1, 4).movedim(1, 0),
    ),
    "windows": (lambda x: x.view(-1, 2, 4), lambda x: x.view(-1, 4, 4)),
    "stacked": (lambda x: torch.stack([x, x.sin()]), lambda x: x.sum(0)),
    "unbound": (lambda x: x.permute(2, 1, 0).mT, lambda x: x.unbind(0)[1]),
    "indexed": (lambda x: x[:, [3, 0, 0]], lambda x: x),
    "doubled batch": (lambda x: torch.cat([x, x.sin()]), lambda x: torch.mul(*x.chunk(2))),
}


@pytest.mark.parametrize("move", MOVES)
def test_samples_are_followed_when_every_axis_has_the_batch_size(move):
    there, back = MOVES[move]
    model = Net(
        lambda m, x: back(m.fc(there(x)) * m.gain).flatten(1), fc=nn.Linear(4, 4), gain=(4,)
    )
    model, inputs = randomised(model, 4, 4)
    found = hessian_diagonal(model, [(inputs[:4], None)], method="exact")
    assert_same(found, gauss_newton(model, inputs[:4], "cross_entropy"))


@pytest.mark.parametrize("loss", LOSSES)
def test_exact_gate_curvature_is_gauss_newton(loss):
    model, inputs = NETWORKS["supernet"]()
    found = gate_curvature(model, batches_of(inputs, 3), loss, "exact", sigma=SIGMA)
    expected = gauss_newton(model, inputs, loss)
    gates = [f"{name}.weight" for name in ("operations", "edges", "channels", "unused")]
    assert_same(found, {name: expected[name] for name in gates})


@pytest.mark.parametrize("method", ["diagonal", "factored"])
def test_gates_get_the_same_by_either_function(method):
    model, inputs = NETWORKS["supernet"]()
    gates, everything = (
        measure(model, [(inputs, None)], method=method, generator=torch.Generator().manual_seed(1))
        for measure in (gate_curvature, hessian_diagonal)
    )
    assert gates["edges.weight"].all()
    assert_same(gates, {name: everything[name] for name in gates})


@pytest.mark.parametrize("loss", LOSSES)
def test_factored_is_unbiased(loss):
    model, inputs = NETWORKS["residual, in place"]()
    generator = torch.Generator().manual_seed(0)
    draws = [(inputs.repeat(200, 1, 1, 1), None)] * 20
    found = hessian_diagonal(model, draws, loss, sigma=SIGMA, generator=generator)
    torch.testing.assert_close(found, gauss_newton(model, inputs, loss), rtol=0.05, atol=1e-12)


@pytest.mark.parametrize("loss", LOSSES)
def test_diagonal_is_exact_without_cross_terms(loss):
    model, inputs = randomised(nn.Linear(4, 3), 4)
    found = hessian_diagonal(model, batches_of(inputs, 2), loss, "diagonal", sigma=SIGMA)
    assert_same(found, gauss_newton(model, inputs, loss))


@pytest.mark.parametrize("drop", [F.dropout, F.dropout1d])
def test_dropout_that_stays_on_has_its_mask_squared(drop):
    model, inputs = randomised(Net(lambda m, x: drop(m.fc(x), 0.5), fc=nn.Linear(4, 6)), 3, 4)
    found = []
    for method in "diagonal", "exact":
        torch.manual_seed(0)
        found.append(hessian_diagonal(model, [(inputs, None)], "mse", method))
    assert_same(*found)
    assert found[0]["fc.bias"].any()


def test_diagonal_follows_the_recursion():
    model, x = randomised(chain(nn.Linear(4, 5), nn.ReLU(), features=5), 4)
    a, p = model[:2](x), model(x).softmax(1)
    h = (a > 0) * ((p * (1 - p)) @ model[3].weight.square())
    found = hessian_diagonal(model, batches_of(x, 2), method="diagonal")
    assert_same(found["0.weight"], h.T @ x.square() / len(x))


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(LOSSES)), st.lists(st.floats(-800, 800), min_size=2, max_size=6))
def test_factors_multiply_to_the_output_hessian(loss, logits):
    outputs = torch.tensor([logits], dtype=torch.float64)
    ours, expected = LOSSES[loss], output_hessian(outputs, loss)
    factors = torch.cat(list(ours.factors(outputs)))
    assert_same(factors.T @ factors, expected)
    assert_same(ours.diagonal(outputs)[0], expected.diagonal())


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(st.sets(st.integers(0, 5), min_size=1), st.sampled_from(["diagonal", "exact"]))
def test_batching_changes_nothing(cuts, method):
    model, inputs = NETWORKS["tied weights"]()
    stream = ((part, None) for part in inputs.tensor_split(sorted(cuts)))
    expected = hessian_diagonal(model, [(inputs, None)], method=method)
    assert_same(hessian_diagonal(model, stream, method=method), expected)


def test_batches_may_differ_in_image_size():
    model, inputs = NETWORKS["residual, in place"]()
    cropped = inputs[:, :, 1:]
    found = hessian_diagonal(model, [(inputs, None), (cropped, None)], method="exact")
    whole, part = (gauss_newton(model, x, "cross_entropy") for x in (inputs, cropped))
    assert_same(found, {name: (whole[name] + part[name]) / 2 for name in whole})
