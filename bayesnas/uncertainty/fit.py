"""From a trained model and its data to a tuned posterior."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from bayesnas.curvature.stream import measuring, with_samples
from bayesnas.devices import forked_randomness, seed_generators
from bayesnas.errors import UserError, first_line
from bayesnas.modules import copy_model
from bayesnas.settings import from_keywords
from bayesnas.task import Batch, Loss, Task, task_for
from bayesnas.task.likelihoods import LIKELIHOODS, Gaussian
from bayesnas.uncertainty.held_out import in_memory
from bayesnas.uncertainty.measure import measured
from bayesnas.uncertainty.posterior import Posterior
from bayesnas.uncertainty.reading import channel_axis, in_logits
from bayesnas.uncertainty.settings import LaplaceSettings


def laplace(
    model: nn.Module,
    batches: Iterable[Any],
    validation: Iterable[Any],
    *,
    loss: Loss = None,
    **settings: Any,
) -> Posterior:
    """The Laplace posterior of a copy of `model`. The keywords are the fields of `LaplaceSettings`.

    `batches` are the training data, read once for the curvature. `validation` sets the posterior's
    scale and, under `mse`, the noise. `loss` is by default the model's own, else `cross_entropy`.

        posterior = laplace(model, train_loader, validation_loader, loss="mse")
        low, high = posterior.predict(inputs).interval(0.95)
    """
    checked = from_keywords(LaplaceSettings, settings, ["loss"])
    model = _own_copy(model)
    weights = {name: w for name, w in model.named_parameters() if w.is_floating_point()}
    if not weights:
        raise UserError(f"{type(model).__name__} has no parameters to be uncertain about.")
    like, generator = next(iter(weights.values())), torch.Generator().manual_seed(checked.seed)
    with measuring(checked.curvature, like, generator):
        first, stream = with_samples(validation, "held-out batches")
        task = _held_out_task(model, first, loss)
        held_out = in_memory(stream, task)
        certain = {name: weight.new_zeros(()) for name, weight in weights.items()}
        point = Posterior(model, certain, task, 0.0, draws=checked.draws, seed=checked.seed)
        point = _fitted(point, held_out, like.device)

        with forked_randomness(like.device):
            seed_generators(checked.seed, like.device)  # the factors sample their positions
            posterior = measured(point, batches, loss, checked)
        return posterior.tuned(held_out, checked.scale)


@torch.inference_mode(False)
def _own_copy(model: nn.Module) -> nn.Module:
    model = copy_model(model)
    for method in "train", "eval":  # a loaded `model.pt2` replaces both by errors
        vars(model).pop(method, None)
    return model.eval()


def _held_out_task(model: nn.Module, first: Any, loss: Loss) -> Task:
    task = task_for(model, first, loss)
    if not task.labelled:
        raise UserError("Each held-out batch needs targets, as (inputs, targets) or as labels.")
    if task.likelihood is None:
        whose = "This loss" if callable(loss) else f"The loss that {type(model).__name__} returns"
        raise UserError(
            f"{whose} is none of the likelihoods that a posterior can be built on: give "
            f"(inputs, targets) and the nearest of loss={', '.join(LIKELIHOODS)}."
        )
    return task


def _fitted(point: Posterior, held_out: list[Batch], device: torch.device) -> Posterior:
    """With outputs read as they are meant, and the noise that scales a Gaussian's curvature."""
    name, example = type(point.model).__name__, held_out[0].repeated(2)
    point = in_logits(point, held_out[0])
    if regresses := isinstance(point.task.likelihood, Gaussian):
        example = example.map(lambda tensor: tensor.to(device))
        point = replace(point, channel_axis=channel_axis(point.model, point.task, example))
    try:
        scores = point.scores(held_out)
    except (RuntimeError, TypeError, IndexError, AssertionError) as error:
        cause = first_line(error)
        raise UserError(f"{name} does not fit the validation batches: {cause}") from error
    if not math.isfinite(scores["log_likelihood"]):
        raise UserError(f"The outputs of {name} are not finite: check its weights and the data.")
    if not regresses:
        return point
    if scores["rmse"] == 0:
        raise UserError("The model has no error on the validation data, so the noise is unknown.")
    return replace(point, task=replace(point.task, likelihood=Gaussian(scores["rmse"])))
