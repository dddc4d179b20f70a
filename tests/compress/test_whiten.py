import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from bayesnas.compress import Budget, compress
from bayesnas.compress.whiten import BLOCK, DAMPING, MOST_GAIN, REACH, Whitened

LR, STEPS = 0.05, 400


def by_qr(matrix):
    """Gram-Schmidt in float64, on rows that the damping has lengthened."""
    matrix = matrix.double().numpy()
    rows = np.hstack([matrix / np.linalg.norm(matrix), DAMPING**0.5 * np.eye(len(matrix))])
    q, r = np.linalg.qr(rows.T)
    return torch.from_numpy(q * np.sign(np.diag(r))).t()[:, : matrix.shape[1]].float()


def moved(weight, gradient, weight_decay=0):
    weight = nn.Parameter(weight.clone())
    before, weight.grad = weight.detach().clone(), gradient.clone()
    optimizer = Whitened([weight], LR, 0.9, weight_decay, STEPS)
    optimizer.step()
    return weight.detach() - before


def assert_along(step, direction, tolerance):
    ours, wanted = (x / x.norm() for x in (step, -direction))
    torch.testing.assert_close(ours, wanted, rtol=0, atol=tolerance)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, BLOCK), st.integers(1, 300), st.integers(1, 200), st.integers(-8, 8))
def test_it_is_gram_schmidt_at_any_rank_and_scale(rows, spare, rank, power):
    torch.manual_seed(0)
    matrix = torch.randn(rows, rank) @ torch.randn(rank, rows + spare) * 10.0**power
    expected = by_qr(matrix)
    for gradient, direction in (matrix, expected), (matrix.t(), expected.t()):
        step = moved(torch.zeros(gradient.shape), gradient)
        assert_along(step, direction, 2e-3)
        assert step.norm().isclose(LR * 1.9 * matrix.norm(), 0.01, 0)


def test_layers_that_step_together_take_the_steps_of_the_plain_definition():
    torch.manual_seed(0)
    blocks = {(2 * BLOCK + 3, 90): 3, (90, 2 * BLOCK): 2, (5, 3, 3, 3): 1, (1, 4, 6): 1, (7, 2): 1}
    weights = [nn.Parameter(torch.randn(shape)) for shape in blocks]
    expected = [weight.detach().double() for weight in weights]
    velocities = [torch.zeros_like(weight) for weight in expected]
    optimizer = Whitened(weights, LR, 0.9, 0.01, STEPS)
    for step in range(4):
        for place, count in enumerate(blocks.values()):
            weight, wanted, velocity = weights[place], expected[place], velocities[place]
            weight.grad = None if place == step else torch.randn_like(weight) / 3**place
            if weight.grad is not None:
                ahead = (weight.grad + 0.9 * velocity.mul_(0.9).add_(weight.grad)).flatten(1)
                wide = ahead.t() if (tall := len(ahead) > ahead.shape[1]) else ahead
                direction = torch.cat([by_qr(block) for block in wide.chunk(count)])
                direction = (direction.t() if tall else direction) / direction.norm()
                aim, plain = REACH / STEPS**0.5 * wanted.norm(), ahead.norm()
                length = aim.clamp(plain, MOST_GAIN * plain)
                wanted.mul_(1 - LR * 0.1).sub_(LR * length * direction.reshape(wanted.shape))
        optimizer.step()
    for weight, wanted in zip(weights, expected, strict=True):
        torch.testing.assert_close(weight.detach().double(), wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_step_is_a_share_of_the_weight_within_bounds_that_the_gradient_sets(layout):
    torch.manual_seed(0)
    weight, gradient = (torch.randn(6, 5, 3, 3).to(memory_format=layout) for _ in range(2))
    torch.testing.assert_close(
        nn.functional.normalize(moved(weight, gradient), dim=(0, 1, 2, 3)).flatten(1),
        nn.functional.normalize(-by_qr(gradient.flatten(1)), dim=(0, 1)),
    )
    plain = LR * 1.9 * gradient.norm()
    lengths = {1: plain, 10: LR * REACH / STEPS**0.5 * weight.norm(), 100: MOST_GAIN * plain / 100}
    for divisor, length in lengths.items():
        assert moved(weight, gradient / divisor).norm().isclose(length, 1e-3)


def test_without_a_gradient_only_decay_moves_a_weight_and_a_zero_weight_can_grow():
    ones, zeros = torch.ones(3, 4), torch.zeros(3, 4)
    torch.testing.assert_close(moved(ones, zeros, weight_decay=0.01), -LR * 0.1 * ones)
    assert (moved(zeros, ones) < 0).all()


def test_an_empty_weight_is_left_alone():
    assert moved(torch.empty(1, 0, 4), torch.empty(1, 0, 4)).shape == (1, 0, 4)


def test_a_deep_cut_recovers_better_than_with_plain_steps(trained, digits):
    batches, (images, labels) = digits

    def loss(whiten):
        quick = {"epochs": 8, "cycles": 3, "curvature_samples": 128, "multiple": 1, "device": "cpu"}
        model = compress(trained, batches, budget=Budget(macs=0.05), whiten=whiten, **quick).model
        return nn.functional.cross_entropy(model(images), labels)

    assert loss(whiten=True) < loss(whiten=False)
