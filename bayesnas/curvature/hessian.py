"""The diagonal of the Gauss-Newton matrix of any model."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.curvature.diagonal import DiagonalWalk
from bayesnas.curvature.factored import FactoredWalk
from bayesnas.curvature.horizon import check_horizon, limited
from bayesnas.curvature.reuse import Walk, WalkCache
from bayesnas.curvature.stream import Estimator, Measurement, differentiating, measuring
from bayesnas.curvature.tape import Tape
from bayesnas.errors import UserError
from bayesnas.task import Batch, Loss, Task


def hessian_diagonal(
    model: nn.Module,
    batches: Iterable[Any],
    loss: Loss | Task = None,
    method: str = "factored",
    *,
    sigma: float = 1.0,
    generator: torch.Generator | None = None,
    parameters: Iterable[str] | None = None,
    horizon: int | None = None,
) -> dict[str, Tensor]:
    """The mean over samples of `diag(J^T H J)` for each parameter, with `model` in eval mode.

    `J` is the Jacobian of a sample's outputs and `H` the Hessian of its loss in those outputs.

    Args:
        batches: read once. `H` does not depend on the targets, which only say what is ignored.
        loss: `cross_entropy` or `bce` of logits, or `mse`, which is `|y - f|^2 / (2 sigma^2)`.
            By default the model's own, else `cross_entropy`. For a loss that is none of the three,
            the result is the mean of each sample's squared gradient.
        method: `exact` takes a backward pass per output. `factored` takes one, and is unbiased.
            `diagonal` takes one, and drops the cross terms at every layer.
        generator: the source of `factored`'s random signs. With it the global one is left alone.
        parameters: the names to measure; by default, all.
        horizon: each output of a recurrent layer is followed back through this many steps, its
            own included; by default, through all.

    >>> batches = [(torch.tensor([[1.0, 2.0], [3.0, 0.0]]), torch.zeros(2, 1))]
    >>> hessian_diagonal(nn.Linear(2, 1), batches, loss="mse", method="exact")
    {'weight': tensor([[5., 2.]]), 'bias': tensor([1.])}
    """
    check_horizon(horizon)
    chosen = _choose(model, parameters)
    like = next(iter(chosen.values()))

    def plan(example: Batch) -> Walk:
        tape = Tape(model, found.task, example, chosen, horizon)
        estimator = Estimator(method, found.task, generator)
        return (DiagonalWalk if method == "diagonal" else FactoredWalk)(tape, estimator)

    with measuring(method, like, generator), torch.autocast(like.device.type, enabled=False):
        found = Measurement(model, batches, loss, sigma, chosen)
        if found.task.likelihood is None:
            _add_squared_gradients(model, found, list(chosen.values()), horizon)
        else:
            WalkCache(plan).add_all(found.batches(), found.totals)
        return found.means()


def _add_squared_gradients(
    model: nn.Module, found: Measurement, weights: list[Tensor], horizon: int | None
) -> None:
    task = found.task
    with task.steady(model), differentiating(model, weights):
        for batch in found.batches():
            for sample in (batch.take([row]) for row in range(batch.samples)):
                with limited(horizon):
                    loss = task.figures(task.run(model, sample), sample).loss
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                for total, gradient in zip(found.totals.values(), gradients, strict=True):
                    total += gradient.to(total.dtype).square()


def _choose(model: nn.Module, names: Iterable[str] | None) -> dict[str, Tensor]:
    available: dict[str, Tensor] = {
        name: value for name, value in model.named_parameters() if value.is_floating_point()
    }
    wanted = list(available if names is None else [names] if isinstance(names, str) else names)
    if not wanted:
        raise UserError(f"There are no parameters of {type(model).__name__} to measure.")
    for name in wanted:
        if name not in available:
            nearest = get_close_matches(name, available, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else "see model.named_parameters()."
            raise UserError(f"{type(model).__name__} has no parameter {name!r}: {hint}")
    return {name: available[name] for name in wanted}
