"""Predictions for batches with targets, from anything that draws outputs."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from bayesnas.bayes.posterior import noise_variance
from bayesnas.curvature.stream import Batches
from bayesnas.errors import UserError
from bayesnas.uncertainty.predictions import Classes, Prediction, Values, combine

Sampler = Callable[[Tensor], Tensor]  # from inputs to outputs, with the draws on axis 0


def pairs(batches: Batches) -> list[tuple[Tensor, Tensor]]:
    """Read held-out batches once, so that every scale is judged on the same samples."""
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise UserError(f"The held-out data must be batches, not {type(batches).__name__}.")
    with torch.random.fork_rng():
        return [pair for batch in batches if len((pair := _pair(batch))[0])]


def predict_held_out(
    sampler: Sampler, batches: Batches, loss: str, noise: Tensor | None = None
) -> tuple[Prediction, Tensor]:
    """The prediction and the targets, with a row for each sample, or for each position of outputs
    with more than two axes. Under `mse`, a `noise` that is not given is fitted to these batches.
    """
    parts, labels = [], []
    # A DataLoader draws from the global generator even when it does not shuffle.
    with torch.random.fork_rng():
        for inputs, targets in map(_pair, batches):
            if len(inputs):
                outputs, rows = _as_rows(sampler(inputs), targets, loss)
                parts.append(combine(outputs, loss))
                labels.append(rows)
    if not parts:
        raise UserError("The held-out batches hold no samples: an iterator can be read only once.")
    targets = torch.cat(labels)

    def joined(name: str) -> Tensor:
        return torch.cat([getattr(part, name) for part in parts])

    if loss != "mse":
        return Classes(joined("logits"), binary=loss == "bce"), targets
    mean, variance = joined("mean"), joined("model_variance")
    if noise is None:
        noise = noise_variance(targets - mean, variance)
    return Values(mean, variance, noise.to(mean).expand_as(mean)), targets


def _pair(batch: object) -> tuple[Tensor, Tensor]:
    match batch:
        case [Tensor() as inputs, Tensor() as targets, *_] if inputs.ndim:
            return inputs, targets
    raise UserError("Each held-out batch must be a pair of tensors, (inputs, targets).")


def _as_rows(outputs: Tensor, targets: Tensor, loss: str) -> tuple[Tensor, Tensor]:
    shape, targets = outputs.shape[1:], targets.to(outputs.device)
    if not targets.isfinite().all():
        raise UserError("The held-out targets are not all finite: check them for NaNs.")
    if loss != "cross_entropy":
        if targets.numel() == shape.numel() and targets.shape[:1] == shape[:1]:
            columns = shape[1] if len(shape) == 2 else 1
            return outputs.reshape(len(outputs), -1, columns), targets.reshape(-1, columns)
    elif len(shape) > 1:
        rows = outputs.movedim(2, -1).flatten(1, -2)
        if targets.is_floating_point() and targets.shape == shape:
            return rows, targets.movedim(1, -1).flatten(0, -2)
        if not targets.is_floating_point() and targets.shape == shape[:1] + shape[2:]:
            if not 0 <= targets.min() <= targets.max() < shape[1]:
                raise UserError(f"The held-out targets must be classes from 0 to {shape[1] - 1}.")
            return rows, targets.flatten().long()
    raise UserError(
        f"Held-out targets of shape {list(targets.shape)} and type {targets.dtype} do not fit "
        f"outputs of shape {list(shape)} under loss={loss}."
    )
