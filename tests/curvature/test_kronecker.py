"""Streamed factors. `tests/surgery/test_posterior.py` has each kind of layer."""

import pytest
import torch
from torch import nn

from bayesnas.curvature.gram import STRIP, Gram
from bayesnas.curvature.kronecker import ENOUGH_ROWS, kronecker_factors
from bayesnas.curvature.stream import Estimator
from bayesnas.surgery.prunable import Prunable
from bayesnas.task import Batch, Task
from tests.surgery.checks import UNLABELLED
from tests.surgery.dense import DenseLayer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gram_of(rows, weights, most_entries=2**28, together=1):
    gram = Gram(rows, len(rows), rows.shape[2], most_entries, together)
    for part, own in zip(rows.split(40, 1), weights.split(40), strict=True):
        gram.add(part, own)
    return gram


def covariance(rows, weights):
    return torch.stack([x.double().t().cov(correction=0, aweights=weights.double()) for x in rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_covariance_is_exact_far_from_zero_and_across_strips(dtype):
    rows, weights = (torch.randn(2, 100, STRIP + 9) + 300).to(dtype), torch.rand(100)
    (found,) = gram_of(rows, weights).blocks(centred=True)
    torch.testing.assert_close(found.double(), covariance(rows, weights), rtol=0, atol=1e-5)


def test_blocks_part_no_channel_and_keep_to_their_entries():
    rows, weights = torch.randn(2, 100, 36).double(), torch.rand(100).double()
    gram = gram_of(rows, weights, most_entries=900, together=3)
    assert [(span.start, span.stop) for span in gram.spans] == [(0, 12), (12, 24), (24, 36)]
    for span, block in zip(gram.spans, gram.blocks(centred=True), strict=True):
        torch.testing.assert_close(block, covariance(rows, weights)[:, span, span])


@pytest.mark.parametrize("first", [0, 30])
def test_ranks_pool_their_rows(first):
    rows, weights = torch.randn(2, 100, 6).double(), torch.rand(100).double()
    rows[:, first:] += 5

    def own(rank):
        span = slice(first, None) if rank else slice(first)
        empty = Gram(rows, 2, 6, 36)
        return gram_of(rows[:, span], weights[span], 36) if rank or first else empty

    # All that a rank sends follows from the mean that is exchanged first.
    common, sent = (own(0).mean + own(1).mean)[:, None] / 2, []

    def sending(tensors):
        sent.append(tensors[0].clone() if sent else tensors[0].copy_(common))

    def receiving(tensors):
        theirs = sent.pop(0)
        tensors[0].copy_(theirs if theirs.equal(common) else (tensors[0] + theirs) / 2)

    own(1).average(sending, 2)
    (pooled := own(0)).average(receiving, 2)
    whole = gram_of(rows, weights, 36)
    torch.testing.assert_close(
        *([x.mean, x.total, x.rows, *x.blocks(centred=True)] for x in (pooled, whole))
    )


def factors_of(model, inputs, estimator):
    network = Prunable(model, inputs[:2])
    layers = {name: site.layer for name, site in network.sites.layers.items()}
    batches = [Batch.of(x) for x in inputs.chunk(4)]
    return kronecker_factors(network.model, layers, batches, len(inputs), estimator)


@pytest.mark.parametrize(("method", "error"), [("exact", 1e-9), ("factored", 0.1)])
def test_a_classifiers_output_factor_is_its_gauss_newton_matrix(method, error):
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4)).double()
    inputs = torch.randn(2000, 5).double()
    factors = factors_of(model, inputs, Estimator(method, Task(labelled=False), None))
    chances, slopes = model(inputs).softmax(1), 1 - model[:2](inputs).square()
    hessians = chances.diag_embed() - chances[:, None] * chances[..., None]
    jacobians = model[2].weight * slopes[:, None]
    expected = (jacobians.mT @ hessians @ jacobians).mean(0)
    ((_, found),) = factors["0.weight"].outputs()
    assert (found[0] - expected).norm() < error * expected.norm()


def test_sampled_positions_give_the_factors_of_all():
    head = nn.Conv1d(2, 1, 1), nn.AdaptiveAvgPool1d(1)
    model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.Conv1d(3, 2, 2), nn.Tanh(), *head).double()
    inputs = 6 * torch.randn(64, 3, 8 * ENOUGH_ROWS // 64).double()
    found = factors_of(model, inputs, Estimator("exact", UNLABELLED, None))["1.weight"]
    dense = DenseLayer(model, "1", inputs)
    assert found.inputs.rows < 1.1 * ENOUGH_ROWS < dense.rows
    ((_, outputs),), (covariances,) = found.outputs(), found.inputs.blocks(centred=True)
    for ours, theirs in (outputs, dense.outputs), (covariances, dense.inputs):
        assert (ours - theirs).norm() < 0.06 * theirs.norm()
