"""The diagonal of the Gauss-Newton matrix of any model that `torch.export` can capture."""

from collections.abc import Iterable
from difflib import get_close_matches

import torch
from torch import Tensor, nn

from bayesnas.curvature.diagonal import DiagonalWalk
from bayesnas.curvature.factored import FactoredWalk
from bayesnas.curvature.horizon import check_horizon
from bayesnas.curvature.loss import OutputHessian
from bayesnas.curvature.network import Network
from bayesnas.curvature.stream import Batches, Estimator, mean_per_sample
from bayesnas.curvature.walks import Walk, Walks
from bayesnas.errors import UserError


def hessian_diagonal(
    model: nn.Module,
    batches: Batches,
    loss: str = "cross_entropy",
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
        batches: pairs `(inputs, targets)`, read once. `H` does not depend on the targets.
        loss: `cross_entropy` or `bce` of logits, or `mse`, which is `|y - f|^2 / (2 sigma^2)`.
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
    estimator = Estimator(method, OutputHessian(loss, sigma), generator)
    check_horizon(horizon)
    chosen = _choose(model, parameters)

    def plan(example: Tensor) -> Walk:
        network = Network(model, example, chosen, horizon)
        if method == "diagonal":
            return DiagonalWalk(network, estimator)
        walk = FactoredWalk(network, estimator)
        return walk if walk.separates_samples else plan(example[:1])

    walks = Walks(plan)
    return mean_per_sample(walks.add, walks.joined(batches), chosen, generator)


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
