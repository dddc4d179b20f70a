"""A model's loss and accuracy on held-out batches, and what chance would give."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.errors import UserError
from bayesnas.kernels.cpu_products import fast_products, has_large_matrix
from bayesnas.task import Task
from bayesnas.task.chance import Chance


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float | None
    samples: int
    chance: Chance | None  # None for a loss that is no likelihood's

    @property
    def score(self) -> float:
        return -self.loss if self.accuracy is None else self.accuracy

    @property
    def named(self) -> dict[str, float]:
        return {"loss": self.loss} | ({} if self.accuracy is None else {"accuracy": self.accuracy})


@torch.no_grad()
def evaluate(
    model: nn.Module,
    batches: Iterable[Any],
    task: Task,
    hardware: Hardware,
    teacher: nn.Module | None = None,
) -> Scores:
    """Without labels, `teacher` gives the targets."""
    hardware.share(model.buffers())
    sums: Any = 0
    tally: Any = 0
    samples = 0
    products = fast_products(has_large_matrix(model))
    # Every model is to see the same samples, even from a loader that shuffles and augments.
    with hardware.forked_randomness(), task.steady(model), hardware.autocast(), products:
        hardware.seed(0)
        for raw in batches:
            batch = task.load(raw, hardware.device)
            outputs = task.run(model, batch.cloned())
            if task.labelled:
                loss, accuracy, count = task.figures(outputs, batch)
            else:
                assert teacher is not None
                values, taught = task.predictions(outputs, batch), task.taught(teacher, batch)
                loss, accuracy, count = task.imitation(values, taught, batch), None, batch.samples
            means = [torch.ones_like(loss), loss, *([] if accuracy is None else [accuracy])]
            sums, samples = (
                sums + torch.stack(means).cpu().double() * int(count),
                samples + batch.samples,
            )
            if task.likelihood is not None:
                tally = tally + task.tally(outputs, batch)
    if isinstance(sums, int) or not sums[0]:
        raise UserError("The held-out batches have no labels that count.")
    mean_loss, *right = (sums[1:] / sums[0]).tolist()
    return Scores(mean_loss, right[0] if right else None, samples, task.chance(tally))


def reported(observer: Observer, step: int, scores: Scores | None) -> str:
    """Tell `observer` the scores, and return them as the end of a log line."""
    named: Mapping[str, float] = scores.named if scores else {}
    observer.scalars(step, {f"validation/{name}": score for name, score in named.items()})
    return "".join(f", validation {name} {score:.4f}" for name, score in named.items())
