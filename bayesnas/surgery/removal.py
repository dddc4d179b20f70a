"""How much more it costs to remove a whole branch than its gate's curvature says.

A gate scales a branch's mean and its signal together, and the layers after it often cancel much of
that. In a pretrained ResNet-18, a removal changes the outputs 15 times as much as predicted.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bayesnas.surgery.coupling import Coupling
from bayesnas.surgery.intercept import changing_outputs
from bayesnas.surgery.sites import along
from bayesnas.task import Batch, Task
from bayesnas.task.batch import tensors_in

NUDGE = 0.2
LEAST_SAMPLES, MOST_SAMPLES = 2, 32


def constant_branch(
    coupling: Coupling, means: Mapping[int, Tensor], unit: int, x: Tensor
) -> Tensor:
    """What stands for `x` once its branch is gone."""
    axis = coupling.branches[unit].channel_axis or 0
    return torch.zeros_like(x) + (along(means[unit], x, axis) if unit in means else 0)


@torch.no_grad()
def removal_factors(
    model: nn.Module,
    coupling: Coupling,
    means: Mapping[int, Tensor],
    task: Task,
    batches: Sequence[Batch],
) -> Tensor:
    """For each unit: the change that its removal makes, over that of a nudge, extrapolated.

    It is at least 1, and 1 for all but the branches in `means`. The two passes for each of those
    together take about twice as many samples as `batches` have.
    """
    factors = torch.ones(coupling.count)
    if not means:
        return factors
    wanted = sum(batch.samples for batch in batches) // len(means)
    few = _first(list(map(task.without_ignored, batches)), max(wanted, LEAST_SAMPLES))
    with task.steady(model):
        plain = [task.run(model, batch.cloned()) for batch in few]

        def distance(unit: int, change: Callable[[Tensor], Tensor]) -> float:
            with changing_outputs(model, {coupling.branches[unit].path: change}):
                return sum(
                    _distance(task, task.run(model, batch.cloned()), outputs, batch)
                    for batch, outputs in zip(few, plain, strict=True)
                )

        for unit in means:
            predicted = distance(unit, lambda x: x * (1 - NUDGE)) / NUDGE**2
            actual = distance(unit, partial(constant_branch, coupling, means, unit))
            if actual > predicted > 0:
                factors[unit] = actual / predicted
    return factors


def _first(batches: list[Batch], samples: int) -> list[Batch]:
    few, left = [], min(samples, MOST_SAMPLES)
    for batch in batches:
        if count := min(left, batch.samples):
            few.append(batch.repeated(count))
            left -= count
    return few


def _distance(task: Task, outputs: Any, others: Any, batch: Batch) -> float:
    if task.likelihood is not None:
        ours, theirs = (task.predictions(x, batch).double() for x in (outputs, others))
        return float(task.imitation(ours, theirs, batch))
    pairs = zip(tensors_in(outputs), tensors_in(others), strict=False)
    return sum(
        float((a - b).square().sum())
        for a, b in pairs
        if a.is_floating_point() and a.shape == b.shape
    )
