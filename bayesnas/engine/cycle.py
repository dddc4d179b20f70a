"""Train under the penalty, measure the curvature, update the variances, prune; and again."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from bayesnas.bayes.budget import Controller, Limit, keep_uncertain
from bayesnas.bayes.priors import Prior
from bayesnas.bayes.updates import entropy
from bayesnas.curvature import Gate, gate_curvature
from bayesnas.engine.observer import CycleReport
from bayesnas.engine.trainer import Trainer
from bayesnas.settings import Pruning


class Prunable(Protocol):
    """A model whose removable parts all stand behind one `Gate`."""

    gate: Gate

    def fold(self) -> None:
        """Set the gates to 1 and leave the function as it is."""

    def remove(self, alive: Tensor) -> None:
        """Take out the parts whose groups are not alive."""


class Cycle:
    """With `lambda` it follows the published algorithm; without, it tempers to meet `limits`.

    The prior stays on the CPU: its updates are many small steps, each waiting for the last.
    """

    def __init__(
        self,
        trainer: Trainer,
        subject: Prunable,
        prior: Prior,
        limits: Sequence[Limit],
        settings: Pruning,
    ) -> None:
        self.trainer, self.subject, self.prior, self.settings = trainer, subject, prior, settings
        self.members = prior.sum(torch.ones(subject.gate.weight.shape))
        self.controller = None if settings.lambda_ else Controller(prior, limits, self.members)
        self.done = torch.tensor(0)
        self.strength = torch.full_like(prior.switch, settings.lambda_ or 0)  # of each penalty
        saved = trainer.saved["cycle"] = nn.ModuleDict({"prior": prior})
        saved.register_buffer("done", self.done)
        saved.register_buffer("strength", self.strength)
        if self.controller is not None:
            saved["controller"] = self.controller

    def run(self, report: Callable[[CycleReport], None], until: int | None = None) -> None:
        """Spread the cycles evenly from the end of the warm-up to step `until`, or to the end."""
        trainer, cycles = self.trainer, self.settings.cycles
        if (state := trainer.observer.restore()) is not None:
            self.subject.remove(state["cycle.prior.alive"])
            trainer.load(state)
        until = trainer.total if until is None else until
        start = self.settings.warmup * until
        for cycle in range(int(self.done) + 1, cycles + 1):
            device = trainer.hardware.device
            shrink = partial(
                self._shrink, copy.deepcopy(self.prior).to(device), self.strength.to(device)
            )
            trainer.train(round(start + (until - start) * cycle / cycles), shrink)
            report(self._prune(cycle))
            self.done += 1
            trainer.save()

    def _shrink(self, prior: Prior, strength: Tensor) -> None:
        # Momentum lengthens the loss's steps by this much, and the penalty's must match.
        rate = self.settings.gate_lr * self.trainer.decay / (1 - self.settings.momentum)
        prior.shrink(self.subject.gate.weight, rate * strength)

    def _prune(self, cycle: int) -> CycleReport:
        prior, trainer = self.prior, self.trainer
        gates = self.subject.gate.weight.detach().to("cpu", copy=True)
        if self.controller is None:
            curvature = self._measure(cycle)
            prior.update(gates, curvature, self.settings.noise_variance)
            alive = keep_uncertain(prior)
            nn.init.ones_(self.subject.gate.weight)
        else:
            # The entropy's threshold has a meaning only for gates at 1.
            self.subject.fold()
            curvature = self._measure(cycle)
            alive, temperature = self.controller.decide(curvature, cycle / self.settings.cycles)
            self.strength.copy_(temperature)
        variance = prior.variance()
        report = CycleReport(
            cycle,
            trainer.step,
            gate=(prior.sum(gates.square()) / self.members).sqrt(),
            curvature=prior.sum(curvature) / self.members,
            variance=variance,
            entropy=entropy(variance),
            measured=prior.alive.clone(),
            alive=alive,
        )
        prior.alive.copy_(alive)
        trainer.hardware.share(trainer.saved["cycle"].buffers())
        self.subject.remove(prior.alive)
        trainer.bind(trainer.momenta())
        return report

    def _measure(self, cycle: int) -> Tensor:
        trainer, hardware, settings = self.trainer, self.trainer.hardware, self.settings
        trainer.seed(2, cycle)
        batches, samples = [], 0
        for batch in trainer.batches:
            batches.append(hardware.load(batch))
            samples += len(batch[0]) * hardware.ranks
            if samples >= settings.curvature_samples:
                break
        trainer.seed(3, cycle, hardware.rank)
        with hardware.autocast():
            # The curvature takes norms as fixed maps, so their statistics must be fresh.
            update_bn(batches[: (len(batches) + 1) // 2], trainer.model)
        hardware.share(trainer.model.buffers())
        (curvature,) = gate_curvature(
            trainer.model, batches, settings.loss, settings.curvature
        ).values()
        hardware.average([curvature])
        return curvature.cpu()
