"""Predictions for batches with targets, from anything that draws outputs."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayesnas.bayes.posterior import noise_variance
from bayesnas.curvature.stream import with_samples
from bayesnas.errors import UserError
from bayesnas.task import Batch, Task
from bayesnas.task.likelihoods import Bernoulli, Categorical, Gaussian
from bayesnas.uncertainty.predictions import Classes, Prediction, Values, combine

Sampler = Callable[[Batch], Tensor]  # gives a task's predictions, with the draws on axis 0


class HeldOut(NamedTuple):
    """A row for each sample, or for each position that counts. `noise` has one for each channel."""

    prediction: Prediction
    targets: Tensor
    noise: Tensor | None = None

    def scores(self) -> dict[str, float]:
        return self.prediction.scores(self.targets)


def in_memory(batches: Iterable[Any], task: Task) -> list[Batch]:
    """Read held-out batches once, so that every scale is judged on the same samples."""
    # A DataLoader draws from the global generator even when it does not shuffle.
    with torch.random.fork_rng([]):
        return [task.load(raw).cloned() for raw in with_samples(batches, "held-out batches")[1]]


def predict_held_out(
    sampler: Sampler,
    batches: Iterable[Any],
    task: Task,
    noise: Tensor | None = None,
    channel_axis: int = 1,
) -> HeldOut:
    """For a Gaussian likelihood, a `noise` that is not given is fitted to these batches."""
    likelihood, parts = task.likelihood, []
    classifies = isinstance(likelihood, Categorical)
    axis = likelihood.axis if isinstance(likelihood, Categorical) else channel_axis
    with torch.random.fork_rng([]):
        for raw in with_samples(batches, "held-out batches")[1]:
            outputs = sampler(batch := task.load(raw))
            rows, targets = _as_rows(outputs, batch, task, axis)
            found = combine(rows, Categorical() if classifies else likelihood)
            if isinstance(found, Classes):
                parts.append([found.logits, targets])
            else:
                parts.append([found.mean, found.model_variance, targets])
    *columns, targets = map(torch.cat, zip(*parts, strict=True))
    if not len(targets):
        raise UserError("The held-out batches have no label that counts.")
    if classifies:
        labels = targets if targets.is_floating_point() else targets[:, 0]
        return HeldOut(Classes(columns[0]), labels)

    def scored(values: Tensor) -> Tensor:
        """Beyond two axes, the mean log-likelihood is that of one value."""
        return values.reshape(-1, 1) if outputs.dim() > 3 else values

    if not isinstance(likelihood, Gaussian):
        return HeldOut(Classes(scored(columns[0]), binary=True), scored(targets))
    mean, variance = columns
    noise = noise_variance(targets - mean, variance) if noise is None else noise.to(mean)
    values = Values(*map(scored, (mean, variance, noise.expand_as(mean))))
    return HeldOut(values, scored(targets), noise)


def _as_rows(outputs: Tensor, batch: Batch, task: Task, axis: int) -> tuple[Tensor, Tensor]:
    """`[draws, rows, channels]` and their targets, without padding and ignored labels."""
    like, likelihood = outputs[0], task.likelihood
    assert likelihood is not None
    if not isinstance(batch.targets, Tensor):
        raise UserError("Each held-out batch needs targets, as (inputs, targets) or as labels.")
    batch = batch.map(lambda tensor: tensor.to(like.device))
    try:
        targets, counted = likelihood.aligned(batch.targets, like)[0], task.counted(like, batch)
        torch.broadcast_shapes(targets.shape, like.shape)
    except (RuntimeError, IndexError) as error:
        raise UserError(
            f"Held-out targets of shape {list(batch.targets.shape)} do not fit outputs of shape "
            f"{list(like.shape)}."
        ) from error
    pooled = like.dim() < 2 or (like.dim() > 2 and isinstance(likelihood, Bernoulli))

    def rows(values: Tensor) -> Tensor:
        return values.reshape(-1, 1) if pooled else values.movedim(axis, -1).flatten(0, -2)

    kept = slice(None) if counted is None else rows(counted.expand_as(like)).all(1)
    if not (targets := rows(targets)[kept]).isfinite().all():
        raise UserError("The held-out targets are not all finite: check them for NaNs.")
    return torch.stack([rows(drawn)[kept] for drawn in outputs]), targets
