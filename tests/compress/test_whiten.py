import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from bayesnas.compress import Budget, compress
from bayesnas.compress.whiten import BLOCK, DAMPING, MOST_GAIN, REACH, Whitened, whitened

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


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, BLOCK), st.integers(1, 300), st.integers(1, 200), st.integers(-8, 8))
def test_it_is_gram_schmidt_at_any_rank_and_scale(rows, spare, rank, power):
    torch.manual_seed(0)
    matrix = torch.randn(rows, rank) @ torch.randn(rank, rows + spare) * 10.0**power
    expected = by_qr(matrix)
    torch.testing.assert_close(whitened(matrix), expected, rtol=0, atol=2e-3)
    torch.testing.assert_close(whitened(matrix.t()), expected.t(), rtol=0, atol=2e-3)


def test_many_rows_are_whitened_in_blocks():
    torch.manual_seed(0)
    matrix = torch.randn(2 * BLOCK + 1, 400)
    expected = torch.cat([by_qr(block) for block in matrix.chunk(3)])
    torch.testing.assert_close(whitened(matrix), expected, rtol=0, atol=1e-4)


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
