"""Gates, and their curvature at the price of one gradient."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.curvature.hessian import hessian_diagonal
from bayesnas.curvature.horizon import check_horizon, limited
from bayesnas.curvature.stream import Estimator, Measurement, differentiating, measuring
from bayesnas.errors import UserError
from bayesnas.operators.following import mixes_samples
from bayesnas.task import Loss, Task


class Gate(nn.Module):
    """Multipliers that start at 1. `Gate(2, 3)` and `Gate((2, 3))` are the same.

    A call returns them with a leading axis to broadcast over the batch. That axis has size 1,
    except inside `gate_curvature`, where every sample has a copy of its own.
    """

    def __init__(self, *shape: int | Sequence[int]) -> None:
        super().__init__()
        sizes = [size for part in shape for size in ([part] if isinstance(part, int) else part)]
        self.weight = nn.Parameter(torch.ones(sizes))
        self.per_sample: Tensor | None = None

    def forward(self) -> Tensor:
        return self.weight.unsqueeze(0) if self.per_sample is None else self.per_sample

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.weight.shape))


def gate_curvature(
    model: nn.Module,
    batches: Iterable[Any],
    loss: Loss | Task = None,
    method: str = "factored",
    *,
    sigma: float = 1.0,
    generator: torch.Generator | None = None,
    horizon: int | None = None,
) -> dict[str, Tensor]:
    """`hessian_diagonal` for the weight of every `Gate` in `model`.

    `factored` and `exact` run the model itself, with its own fused operations, and record
    nothing: the gradient of a sample's copy of a gate is that sample's `sum(v a)`.
    """
    check_horizon(horizon)
    gates = {
        f"{name}.weight": module
        for name, module in model.named_modules()
        if isinstance(module, Gate)
    }
    if not gates:
        raise UserError(f"{type(model).__name__} has no Gate: use hessian_diagonal for weights.")
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_var is None:
            raise mixes_samples(f"layer {name!r}")
    if method == "diagonal":
        return hessian_diagonal(
            model,
            batches,
            loss,
            method,
            sigma=sigma,
            generator=generator,
            parameters=gates,
            horizon=horizon,
        )

    weights = {name: gate.weight for name, gate in gates.items()}
    like = next(iter(weights.values()))
    with measuring(method, like, generator), differentiating(model, []):
        found = Measurement(model, batches, loss, sigma, weights)
        estimator = Estimator(method, found.task, generator)
        for batch in found.batches():
            with _per_sample_copies(list(gates.values()), batch.samples) as copies:
                with found.task.steady(model), limited(horizon):
                    outputs = found.task.run(model, batch)
                for products in estimator.through_loss(outputs, batch, copies):
                    for total, product in zip(found.totals.values(), products, strict=True):
                        if product is not None:
                            total += product.to(total.dtype).square().sum(0)
        return found.means()


@contextmanager
def _per_sample_copies(gates: Sequence[Gate], samples: int) -> Iterator[list[Tensor]]:
    copies = [
        gate.weight.detach().expand(samples, *gate.weight.shape).clone().requires_grad_()
        for gate in gates
    ]
    for gate, copy in zip(gates, copies, strict=True):
        gate.per_sample = copy
    try:
        yield copies
    finally:
        for gate in gates:
            gate.per_sample = None
