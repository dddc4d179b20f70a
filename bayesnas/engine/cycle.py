"""Train under the penalty, measure the curvature, update the variances, prune; and again."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from bayesnas.bayes.budget import Controller, Limit, keep_uncertain
from bayesnas.bayes.priors import Prior
from bayesnas.bayes.quota import Quota
from bayesnas.bayes.updates import entropy
from bayesnas.curvature import Gate, gate_curvature
from bayesnas.engine.observer import CycleReport, State
from bayesnas.engine.trainer import Trainer
from bayesnas.errors import UserError
from bayesnas.settings import Pruning

Sample = list[tuple[Tensor, Tensor]]  # the batches that one cycle measures on


class Prunable(Protocol):
    """A model whose removable parts all stand behind one `Gate`."""

    @property
    def gate(self) -> Gate: ...

    def fold(self) -> None:
        """Set the gates to 1 and leave the function as it is."""


class Supernet(Prunable, Protocol):
    def remove(self, alive: Tensor) -> None:
        """Take out the parts whose groups are not alive. The others keep their shapes."""


class Cycle:
    """With `lambda` it follows the published algorithm; without, it tempers to meet `limits`.

    The prior stays on the CPU: its updates are many small steps, each waiting for the last.
    Subclasses say what the prior is on, and how a network is made smaller.
    """

    def __init__(
        self,
        trainer: Trainer,
        subject: Prunable,
        prior: Prior,
        limits: Sequence[Limit],
        settings: Pruning,
        quotas: Sequence[Quota] = (),
    ) -> None:
        self.trainer, self.subject, self.prior, self.settings = trainer, subject, prior, settings
        self.measured = trainer.model  # whose outputs the curvature is of
        self.members = prior.sum(torch.ones(self.values().shape))
        tempers = not settings.lambda_
        self.controller = Controller(prior, limits, self.members, quotas) if tempers else None
        self.done = torch.tensor(0)
        self._pull = 0.0  # for each step
        saved = trainer.saved["cycle"] = nn.ModuleDict({"prior": prior})
        saved.register_buffer("done", self.done)
        if self.controller is not None:
            saved["controller"] = self.controller

    def resume(self) -> None:
        """Go on from the observer's checkpoint, if it has one and training has not begun."""
        if not self.trainer.step and (state := self.trainer.observer.restore()) is not None:
            self.reshape(state)
            self.trainer.load(state)

    def run(
        self, report: Callable[[CycleReport], None], until: int | None = None, since: int = 0
    ) -> None:
        """Warm up from step `since`, then spread the cycles evenly to step `until`, or the end."""
        trainer, cycles = self.trainer, self.settings.cycles
        self.resume()
        until = trainer.total if until is None else until
        start = since + self.settings.warmup * (until - since)
        trainer.gates_from = start  # gates that learn before the weights do favour shortcuts
        self._pull = self.settings.pull * cycles / max(until - start, cycles)
        for cycle in range(int(self.done) + 1, cycles + 1):
            shrink = partial(self.shrink, copy.deepcopy(self.prior).to(trainer.hardware.device))
            trainer.train(round(start + (until - start) * cycle / cycles), shrink)
            report(outcome := self._prune(cycle))
            while cycle == cycles and self._cut_too_little(outcome):
                report(outcome := self._prune(cycle))
            self.done += 1
            trainer.save()

    def values(self) -> Tensor:
        """What the prior is on."""
        return self.subject.gate.weight

    def curvature(self, batches: Sample) -> Tensor:
        """The curvature in `values`, on this rank's batches."""
        settings = self.settings
        (curvature,) = gate_curvature(
            self.measured, batches, settings.loss, settings.curvature
        ).values()
        return curvature

    def irreplaceable(self, curvature: Tensor, batches: Sample) -> Tensor:
        """The part of the curvature that `remove` could not make up for."""
        return curvature

    def shrink(self, prior: Prior) -> None:
        """The penalty's step, which follows each of the loss's.

        Under a budget it is a share of the Newton step `T / h`, which is 1 less the variance. A
        gradient step would depend on the loss's scale, and can drive a whole network to zero.
        """
        if self.controller is None:
            prior.shrink(self.values(), self.penalty_step(self.settings.gate_lr))
        else:
            prior.shrink(self.values(), self._pull * (1 - prior.switch))

    def penalty_step(self, lr: float) -> float:
        """Momentum lengthens the loss's steps, and the penalty's must match."""
        settings = self.settings
        return (settings.lambda_ or 0) * lr * self.trainer.decay / (1 - settings.momentum)

    def remove(self, batches: Sample) -> None:
        """Take out what the prior has given up. `batches` are those of the curvature."""
        cast(Supernet, self.subject).remove(self.prior.alive)
        self.trainer.bind(self.trainer.momenta())

    def reshape(self, state: State) -> None:
        """Give the dense network the shapes of a checkpoint."""
        cast(Supernet, self.subject).remove(state["cycle.prior.alive"])

    def _cut_too_little(self, outcome: CycleReport) -> bool:
        """A size that is measured, such as latency, is known only once the network is cut."""
        if self.controller is None or outcome.alive.equal(outcome.measured):
            return False
        return self.controller.over_budget(self.prior.alive)

    def _prune(self, cycle: int) -> CycleReport:
        prior, trainer = self.prior, self.trainer
        gates = self.values().detach().to("cpu", copy=True)
        batches = self.sample(cycle)
        if self.controller is None:
            curvature = self._measure(cycle, batches)
            prior.update(gates, curvature, self.settings.noise_variance)
            alive = keep_uncertain(prior)
            nn.init.ones_(self.subject.gate.weight)
        else:
            # The entropy's threshold has a meaning only for gates at 1.
            self.subject.fold()
            curvature = self.irreplaceable(self._measure(cycle, batches), batches)
            alive = self.controller.decide(curvature, cycle / self.settings.cycles)
        variance = prior.variance()
        report = CycleReport(
            cycle,
            trainer.step,
            gate=(prior.sum(gates.square()) / self.members).sqrt(),
            curvature=prior.sum(curvature) / self.members,
            variance=variance,
            entropy=entropy(variance, prior.threshold),
            measured=prior.alive.clone(),
            alive=alive,
        )
        prior.alive.copy_(alive)
        trainer.hardware.share(trainer.saved["cycle"].buffers())
        report.alive = prior.alive.clone()
        self.remove(batches)
        return report

    def sample(self, cycle: int) -> Sample:
        trainer, hardware, settings = self.trainer, self.trainer.hardware, self.settings
        trainer.seed(2, cycle)
        batches, samples = [], 0
        for batch in trainer.another_pass():
            batches.append(hardware.load(batch))
            samples += len(batch[0]) * hardware.ranks
            if samples >= settings.curvature_samples:
                break
        return batches

    def _measure(self, cycle: int, batches: Sample) -> Tensor:
        trainer, hardware = self.trainer, self.trainer.hardware
        trainer.seed(3, cycle, hardware.rank)
        trainer.refresh_norms(batches)  # the curvature takes them as fixed maps
        curvature = self.curvature(batches)
        hardware.average([curvature])
        if not curvature.isfinite().all():
            raise UserError(
                f"The curvature is not finite in cycle {cycle}: "
                "check the data for NaNs, or lower lr."
            )
        return curvature.cpu()
