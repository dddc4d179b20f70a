"""What it costs to remove a whole branch, measured by removing it.

No curvature predicts so large a step: in a pretrained ResNet-18, a block's removal changes the
outputs 15 times as much as that of its gate says.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from math import ceil
from typing import Any

import numpy as np
import torch
from scipy.optimize import brentq
from torch import Tensor, nn

from bayesnas.operators.intercept import changing_outputs
from bayesnas.surgery.coupling import Coupling
from bayesnas.surgery.sites import along
from bayesnas.task import Batch, Task
from bayesnas.task.likelihoods import Categorical

LEAST_SAMPLES, MOST_SAMPLES = 4, 128
PARTS = 4  # a loss that is no likelihood's is compared on at least so many batches


def constant_branch(
    coupling: Coupling, means: Mapping[int, Tensor], unit: int, x: Tensor
) -> Tensor:
    """What stands for `x` once its branch is gone."""
    axis = coupling.branches[unit].channel_axis or 0
    return torch.zeros_like(x) + (along(means[unit], x, axis) if unit in means else 0)


@torch.no_grad()
def removal_losses(
    model: nn.Module,
    coupling: Coupling,
    means: Mapping[int, Tensor],
    task: Task,
    batches: Sequence[Batch],
    samples: int,
) -> dict[int, float]:
    """Twice what each branch in `means` adds to a sample's loss, in the units of the curvature.

    The trials together take about as many `samples` as the curvature did.
    """
    totals, count = dict.fromkeys(means, 0.0), 0
    wanted = min(max(samples // max(len(means), 1), LEAST_SAMPLES), MOST_SAMPLES) * bool(means)
    size = wanted if task.likelihood else max(ceil(wanted / PARTS), 2)
    with task.steady(model):
        for whole in map(task.without_ignored, batches):
            rows = range(min(whole.samples, wanted - count))
            for start in rows[:: max(size, 1)]:
                batch = whole.take(rows[start : start + size])
                plain, count = task.run(model, batch.cloned()), count + batch.samples
                for unit in means:
                    constant = partial(constant_branch, coupling, means, unit)
                    with changing_outputs(model, {coupling.branches[unit].path: constant}):
                        totals[unit] += _change(task, task.run(model, batch.cloned()), plain, batch)
    return {unit: total / max(count, 1) for unit, total in totals.items()}


def _change(task: Task, outputs: Any, plain: Any, batch: Batch) -> float:
    """Summed over the samples."""
    if (likelihood := task.likelihood) is None:  # the curvature is then the squared gradient
        ours, theirs = (task.figures(x, batch).loss for x in (outputs, plain))
        return float(batch.samples * (ours - theirs)) ** 2
    ours, theirs = (task.predictions(x, batch) for x in (outputs, plain))
    changes, counted = likelihood.imitation(ours, theirs), task.counted(ours, batch)
    softening = likelihood.softening if isinstance(likelihood, Categorical) else 1
    return 2 * float((changes if counted is None else changes * counted).sum()) / softening**2


def branch_importance(loss: float, inner: Sequence[np.ndarray]) -> float:
    """The price of the whole branch above which removing it beats narrowing it.

    `inner` has the losses of each group in it. At a price `p` for all its `n` units, a unit goes if
    its loss is under `p / n`, so keeping the branch costs the sum of the lesser of the two.
    """
    if not np.isfinite(loss):
        return float(np.finfo(np.float32).max ** 0.5)
    total = sum(losses.sum() for losses in inner)
    if not (loss > 0 and total > 0):
        return max(loss, 0)
    emptying = max(losses.max() * len(losses) for losses in inner) * len(inner)
    if loss >= total * (1 - 1e-9):
        return emptying * loss / total

    def narrowing(price: float) -> float:
        return sum(np.minimum(x, price * emptying / len(x) / len(inner)).sum() for x in inner)

    return emptying * brentq(lambda price: narrowing(price) / loss - 1, 0, 1)
