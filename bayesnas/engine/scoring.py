"""A model's loss and accuracy on held-out batches."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.errors import UserError
from bayesnas.task import Batch, Batches, Figures, Task


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: Batches,
    task: Task,
    hardware: Hardware,
    teacher: nn.Module | None = None,
) -> dict[str, float]:
    """The mean loss, and the accuracy if there are labels. Without any, `teacher` gives them."""

    def figures(batch: Batch) -> Figures:
        if task.labelled:
            return task.figures(task.run(model, batch), batch)
        assert teacher is not None
        return task.imitating(model, teacher, batch)

    hardware.share(model.buffers())
    sums: Any = 0
    # Every model is to see the same samples, even from a loader that shuffles and augments.
    with hardware.forked_randomness(), task.steady(model), hardware.autocast():
        hardware.seed(0)
        for raw in batches:
            loss, accuracy, count = figures(task.load(raw, hardware.device).cloned())
            means = [torch.ones_like(loss), loss, *([] if accuracy is None else [accuracy])]
            sums = sums + torch.stack(means).double() * count
    if isinstance(sums, int) or not sums[0]:
        raise UserError("The held-out batches have no labels that count.")
    return dict(zip(("loss", "accuracy"), (sums[1:] / sums[0]).tolist(), strict=False))


def reported(observer: Observer, step: int, scores: Mapping[str, float]) -> str:
    """Tell `observer` the scores, and return them as the end of a log line."""
    observer.scalars(step, {f"validation/{name}": score for name, score in scores.items()})
    return "".join(f", validation {name} {score:.4f}" for name, score in scores.items())
