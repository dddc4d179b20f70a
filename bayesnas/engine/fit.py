"""Refusing a user's model that does not fit their batches, before any training."""

import torch
from torch import Tensor, nn

from bayesnas.curvature.stream import check_outputs
from bayesnas.engine.losses import loss_of
from bayesnas.errors import UserError
from bayesnas.graph.capture import evaluating


def check_fit(model: nn.Module, inputs: Tensor, targets: Tensor, loss: str) -> None:
    name = type(model).__name__
    try:
        with evaluating(model), torch.no_grad():
            value = loss_of(loss, check_outputs(model(inputs), len(inputs)).cpu(), targets.cpu())
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} does not fit inputs of shape {list(inputs.shape)} and targets of shape "
            f"{list(targets.shape)} under loss={loss}: {cause}"
        ) from error
    if not value.isfinite():
        raise UserError(
            f"The loss of {name} is not finite: check its weights and the data for NaNs."
        )
