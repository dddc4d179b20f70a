"""How every chain of blocks trains: the supernet, the plain baseline, and a design afresh."""

from collections.abc import Mapping
from functools import cache
from itertools import islice
from typing import Any

import torch
import yaml
from torch import nn

from bayesnas.compress.whiten import whitened
from bayesnas.engine.descent import Descent
from bayesnas.engine.length import usual_epochs
from bayesnas.engine.trainer import Stage, Trainer
from bayesnas.engine.workload import Customs
from bayesnas.runs.config import CONF
from bayesnas.task import Batch, Figures
from bayesnas.task.likelihoods import Gaussian

RISE = 0.05  # the share of the steps in which the learning rate climbs to its peak
USUAL_EPOCHS, LEAST_STEPS = 20, 1000
BATCHES_FOR_UNIT = 16


@cache
def block_defaults() -> Mapping[str, Any]:
    return yaml.safe_load((CONF / "space" / "blocks.yaml").read_bytes())


def block_epochs(batches: int, macs_a_batch: float) -> int:
    return usual_epochs(USUAL_EPOCHS, LEAST_STEPS, batches, macs_a_batch)


def begin_recipe(
    trainer: Trainer,
    network: nn.Module,
    named: Mapping[str, nn.Parameter],
    smoothing: float,
    customs: Customs | None = None,
) -> None:
    """`network` is the trainer's model or lies in it, and has the parameters that are `named`."""
    settings, steps, customs = trainer.settings, trainer.total, customs or Customs()
    task, variance = trainer.task.smoothed(smoothing), _set_unit(trainer, network)

    def objective(batch: Batch) -> Figures:
        figures = task.figures(task.run(trainer.model, batch), batch)
        return figures._replace(loss=figures.loss / variance)

    def decay(step: int) -> float:
        return min((step + 1) / max(RISE * steps, 1), (steps - step) / ((1 - RISE) * steps), 1)

    optimizer = customs.optimizer or whitened(settings, steps)
    descent = Descent(named, optimizer, decay, customs.schedule and (customs.schedule, steps))
    trainer.begin(Stage(trainer.batches, objective, [descent]))


def _set_unit(trainer: Trainer, network: Any) -> float:
    """Give a network that predicts values their mean and deviation. Returns their variance."""
    if not isinstance(trainer.task.likelihood, Gaussian):
        return 1.0
    trainer.seed(4)
    batches = islice(trainer.another_pass(), BATCHES_FOR_UNIT)
    targets = torch.cat([batch.targets.reshape(batch.samples, -1) for batch in batches]).float()
    deviation, mean = torch.std_mean(targets, 0, correction=0)
    network.unit = torch.stack([mean, deviation.where(deviation > 0, deviation.max().item() or 1)])
    trainer.hardware.share([network.unit])
    return float(network.unit[1].square().mean())
