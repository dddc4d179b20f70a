"""The fitting and the measuring of a cycle whose network trains by gradient steps."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bayesnas.bayes.priors import Prior
from bayesnas.engine.observer import Stretch
from bayesnas.engine.policies import PenaltyPolicy
from bayesnas.engine.trainer import Trainer
from bayesnas.errors import UserError
from bayesnas.modules import keeping_modes, running_norms, start_training
from bayesnas.task import Batch

LEAST_BATCH = 32  # smaller ones are joined: they are slow, and their norm statistics are biased
FEW_SAMPLES = 512
CLEARLY = 0.1  # a smaller gain in the loss of a few samples may be chance


@dataclass
class PenalisedFit:
    """Spreads `rounds` evenly from step `start` to `end`. `shrink` takes the penalty's step.

    With `at_once`, the first round is over at `start`.
    """

    trainer: Trainer
    prior: Prior
    policy: PenaltyPolicy
    shrink: Callable[[Prior, Tensor | float], None]
    start: float
    end: int
    rounds: int
    at_once: bool = False

    def __call__(self, number: int) -> None:
        trainer, steps = self.trainer, self.end_of(2) - self.end_of(1)
        prior = copy.deepcopy(self.prior).to(trainer.hardware.device)

        def penalise() -> None:
            decay = trainer.stage.descents[0].share(trainer.step)
            self.shrink(prior, self.policy.step_length(prior, decay, steps))

        trainer.train(round(self.end_of(number)), penalise)

    def stretches(self, done: int, cost: Callable[[int], float]) -> list[Stretch]:
        """The rest of the run. `cost` is that of a step after so many cycles."""
        rounds = range(done + 1, self.rounds + 1)
        pruning = [Stretch(round(self.end_of(n)), cost(n - 1), measures=True) for n in rounds]
        return [*pruning, Stretch(self.trainer.total, cost(self.rounds), measures=False)]

    def end_of(self, number: int) -> float:
        done, rounds = number - self.at_once, max(self.rounds - self.at_once, 1)
        return self.start + (self.end - self.start) * done / rounds


@dataclass
class Calibration:
    """The batches that each round measures on: at least so many `samples` over all ranks.

    With a `loss`, norms get new statistics only if those clearly lower it. A model that has not
    trained has statistics from all its data, and a few samples' are often worse.
    """

    trainer: Trainer
    samples: int
    loss: Callable[[list[Batch]], float] | None = None

    def draw(self, number: int) -> list[Batch]:
        return list(self.stream(number))

    def stream(self, number: int) -> Iterator[Batch]:
        """The same, without holding them all."""
        self.trainer.seed(2, number)
        waiting: list[Batch] = []
        samples = 0
        for batch in self.trainer.another_pass():
            small = sum(part.samples for part in waiting) + batch.samples <= LEAST_BATCH
            if waiting and not (small and self._may_join(batch) and batch.joins(waiting[0])):
                yield Batch.joined(waiting)
                waiting = []
            waiting.append(batch)
            samples += batch.samples * self.trainer.hardware.ranks
            if samples >= self.samples:
                break
        yield Batch.joined(waiting)

    def few(self, number: int) -> list[Batch]:
        """Enough for the statistics of norms, and for trials."""
        return replace(self, samples=min(self.samples, FEW_SAMPLES)).draw(number)

    def _may_join(self, batch: Batch) -> bool:
        """Batches of large samples are small because more would not fit the memory."""
        return batch.inputs()[0].is_floating_point() and (
            sum(x.numel() for x in batch.inputs()) <= 4096 * batch.samples
        )

    def curvature(self, number: int, batches: list[Batch], measure: Callable[[], Tensor]) -> Tensor:
        """What `measure` gives on each rank's `batches`, as a mean on the CPU."""
        trainer, hardware = self.trainer, self.trainer.hardware
        trainer.seed(3, number, hardware.rank)
        self.refresh_norms(batches)  # the curvature takes them as fixed maps
        with trainer.stage.context:
            curvature = measure()
        hardware.average([curvature])
        if not curvature.isfinite().all():
            raise UserError(
                f"The curvature is not finite in cycle {number}: "
                "check the data for NaNs, or lower lr."
            )
        return curvature.float().cpu()

    @torch.no_grad()
    def refresh_norms(self, batches: list[Batch]) -> None:
        """Set the statistics of the norms that are not frozen from the first half of `batches`."""
        trainer, model = self.trainer, self.trainer.model
        half = (len(batches) + 1) // 2
        others = batches[half:] or batches
        batches = [batch for batch in batches[:half] if batch.samples > 1]
        with keeping_modes(model), trainer.hardware.autocast():
            start_training(model, trainer.stage.holds_norms)
            momenta = {norm: norm.momentum for norm in running_norms(model)}
            if not momenta:
                return
            stored = [(buffer, buffer.clone()) for norm in momenta for buffer in norm.buffers()]
            before = self.loss and self.loss(others)
            for count, batch in enumerate(batches, 1):
                for norm in momenta:
                    norm.momentum = 1 / count
                trainer.task.run(model, batch.cloned())
            for norm, momentum in momenta.items():
                norm.momentum = momentum
        if self.loss and before is not None and before - CLEARLY * abs(before) <= self.loss(others):
            for buffer, values in stored:
                buffer.copy_(values)
        trainer.hardware.share(model.buffers())
