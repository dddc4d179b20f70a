"""The untuned posterior, from one reading of the training batches."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from bayesnas.bayes.posterior import laplace_variance
from bayesnas.curvature import hessian_diagonal
from bayesnas.curvature.kronecker import Factors, kronecker_factors
from bayesnas.curvature.stream import Estimator, with_samples
from bayesnas.errors import UserError, first_line
from bayesnas.operators.channels.flow import Layer
from bayesnas.task import Batch, Loss, task_for
from bayesnas.uncertainty.correlation import layer_posterior
from bayesnas.uncertainty.layers import dense_layers, own_tensors
from bayesnas.uncertainty.posterior import Posterior
from bayesnas.uncertainty.settings import LaplaceSettings

MOST_ENTRIES = 2**24  # of a factor, whose eigenvectors are needed: up to 4,096 columns in a block
HELD_BATCHES = 16  # which the diagonal reads at once, since each of its calls traces the model


def measured(
    point: Posterior, batches: Iterable[Any], loss: Loss, settings: LaplaceSettings
) -> Posterior:
    """Training batches may have another form than the held-out ones, or no targets."""
    first, stream = with_samples(batches)
    task = task_for(point.model, first, loss, measuring=True)
    task = replace(task, likelihood=point.task.likelihood, pick=point.task.pick)
    generator = torch.Generator().manual_seed(settings.seed)
    estimator, loaded = Estimator(settings.curvature, task, generator), map(task.load, stream)
    if settings.covariance == "diagonal" or settings.curvature == "diagonal":
        return _diagonal(point, loaded, estimator, settings)

    device = next(point.model.parameters()).device
    counted = (
        batch.map(lambda tensor: tensor.detach().to(device, copy=True))
        for batch in map(task.without_ignored, loaded)
        if batch.samples
    )
    if (example := next(counted, None)) is None:
        raise UserError("The training batches have no label that counts.")
    counted_again = chain([example], counted)
    try:
        replace(point, task=task, scale=1.0, draws=2, linearised=True).sample(example)
        layers = _reached_layers(point, example, estimator)
    except RuntimeError as error:
        problem = f"{type(point.model).__name__} cannot be linearised: {first_line(error)}"
        if settings.covariance:
            raise UserError(f"{problem} Use covariance='diagonal'.") from error
        warnings.warn(f"{problem} Its posterior is diagonal.", stacklevel=3)
        return _diagonal(point, counted_again, estimator, settings)
    return _kronecker(point, layers, counted_again, example.samples, estimator, settings)


def _diagonal(
    point: Posterior, batches: Iterable[Batch], estimator: Estimator, settings: LaplaceSettings
) -> Posterior:
    read, task, weights = 0, estimator.task, dict(point.model.named_parameters())

    def counting() -> Iterator[Batch]:
        nonlocal read
        for batch in batches:
            yield batch
            read += task.without_ignored(batch).samples

    curvatures = hessian_diagonal(
        point.model, counting(), task, estimator.method, generator=estimator.generator
    )
    samples = settings.training_samples or read
    return replace(point, variances=_variances(weights, curvatures, samples))


def _kronecker(
    point: Posterior,
    layers: Mapping[str, Layer],
    batches: Iterator[Batch],
    batch_size: int,
    estimator: Estimator,
    settings: LaplaceSettings,
) -> Posterior:
    model, weights, read = point.model, dict(point.model.named_parameters()), 0
    in_layers = {name for layer in layers.values() for name in own_tensors(layer, weights)}
    totals = {name: zero for name, zero in point.variances.items() if name not in in_layers}

    def adding_diagonals() -> Iterator[Batch]:
        nonlocal read
        method, generator = estimator.method, estimator.generator
        while held := list(islice(batches, HELD_BATCHES)):
            read += (count := sum(batch.samples for batch in held))
            if totals:
                means = hessian_diagonal(
                    model, held, estimator.task, method, generator=generator, parameters=totals
                )
                totals.update({name: totals[name] + count * means[name] for name in means})
            yield from held

    # With one batch's size as the total, no rare sample that has most of the curvature is skipped.
    factors = kronecker_factors(
        model, layers, adding_diagonals(), batch_size, estimator, MOST_ENTRIES
    )
    samples, correlations = settings.training_samples or read, []
    variances = _variances(weights, {name: total / read for name, total in totals.items()}, samples)
    for name, layer in layers.items():
        _check_finite(_blocks(found := factors.pop(name)))
        correlation, own = layer_posterior(layer, found, weights, samples, settings.prior)
        correlations.append(correlation)
        variances |= own
    return replace(
        point,
        variances={name: variances[name] for name in point.variances},
        correlations=tuple(correlations),
        linearised=True,
        tolerance=settings.tolerance,
    )


def _reached_layers(point: Posterior, example: Batch, estimator: Estimator) -> dict[str, Layer]:
    """Those inside one fused call, as in `nn.MultiheadAttention`, are out of the factors' reach."""
    layers = dense_layers(point.model, estimator.task, example)
    one_pass = replace(estimator, method="factored", generator=torch.Generator())
    trial = kronecker_factors(point.model, layers, [example], example.samples, one_pass, 2**20)
    return {name: layer for name, layer in layers.items() if trial[name].inputs.total != 0}


def _variances(
    weights: Mapping[str, Tensor], curvatures: Mapping[str, Tensor], samples: int
) -> dict[str, Tensor]:
    variances = {
        name: laplace_variance(weights[name].detach(), curvature, samples)
        for name, curvature in curvatures.items()
    }
    _check_finite(variances.values())
    return variances


def _blocks(factors: Factors) -> Iterator[Tensor]:
    yield from factors.inputs.blocks(centred=False)
    yield from (block for _, block in factors.outputs())


def _check_finite(tensors: Iterable[Tensor]) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise UserError("The curvature is not finite: check the training inputs for NaNs.")
