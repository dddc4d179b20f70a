"""From a trained model and its data to a tuned posterior."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.bayes.posterior import laplace_variance
from bayesnas.curvature import hessian_diagonal
from bayesnas.curvature.stream import Batches
from bayesnas.errors import UserError
from bayesnas.uncertainty.held_out import pairs
from bayesnas.uncertainty.posterior import Posterior
from bayesnas.uncertainty.settings import LaplaceSettings


def laplace(model: nn.Module, batches: Batches, validation: Batches, **settings: Any) -> Posterior:
    """The Laplace posterior of a copy of `model`. The keywords are the fields of `LaplaceSettings`.

    `batches` are the training data, read once for the curvature. `validation` sets the posterior's
    scale and, under `mse`, the noise.

        posterior = laplace(model, train_loader, validation_loader, loss="mse")
        low, high = posterior.predict(inputs).interval(0.95)
    """
    checked, held_out = LaplaceSettings(**settings), pairs(validation)
    model = _own_copy(model)
    weights = {name: w for name, w in model.named_parameters() if w.is_floating_point()}
    if not weights:
        raise UserError(f"{type(model).__name__} has no parameters to be uncertain about.")
    certain = {name: weight.new_zeros(()) for name, weight in weights.items()}
    point = Posterior(model, certain, checked.loss, 0.0, draws=checked.draws, seed=checked.seed)
    sigma, read = _check_fit(point, held_out), 0

    def counted() -> Iterator[Sequence[Any]]:
        nonlocal read
        for batch in batches:
            yield batch  # `hessian_diagonal` checks it first
            read += len(batch[0])

    generator = torch.Generator().manual_seed(checked.seed)
    curvatures = hessian_diagonal(
        model, counted(), checked.loss, checked.curvature, sigma=sigma, generator=generator
    )
    samples = checked.training_samples or read
    variances = {
        name: laplace_variance(weights[name].detach(), curvature, samples)
        for name, curvature in curvatures.items()
    }
    if not all(variance.isfinite().all() for variance in variances.values()):
        raise UserError("The curvature is not finite: check the training inputs for NaNs.")
    return replace(point, variances=variances).tuned(held_out, checked.scale)


def _own_copy(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for method in "train", "eval":  # a loaded `model.pt2` replaces both by errors
        vars(model).pop(method, None)
    return model.eval()


def _check_fit(point: Posterior, held_out: list[tuple[Tensor, Tensor]]) -> float:
    """Return the deviation of the noise, which scales the curvature of `mse`."""
    name = type(point.model).__name__
    try:
        scores = point.scores(held_out)
    except (RuntimeError, TypeError, IndexError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} does not fit the validation batches: {cause}") from error
    if not math.isfinite(scores["log_likelihood"]):
        raise UserError(f"The outputs of {name} are not finite: check its weights and the data.")
    if scores.get("rmse") == 0:
        raise UserError("The model has no error on the validation data, so the noise is unknown.")
    return scores.get("rmse", 1.0)
