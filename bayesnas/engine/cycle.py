"""Fit under the prior, measure the curvature, decide what stays, cut; and again."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from bayesnas.bayes.priors import Prior
from bayesnas.bayes.updates import entropy
from bayesnas.engine.observer import CycleReport, State, within


class Parts(Protocol):
    """What the prior is on: candidates, channels or weights."""

    def values(self) -> Tensor: ...

    def curvature(self, cycle: int) -> Tensor:
        """In `values`, on the CPU."""

    def cut(self, cycle: int) -> None:
        """Take out the groups that are no longer alive in the prior."""


class Policy(Protocol):
    """What sets the size: a budget, a fixed penalty, or the evidence."""

    def decide(self, values: Tensor, curvature: Tensor, progress: float) -> Tensor:
        """Update the prior's variances, and return the groups that stay."""

    def met(self) -> bool:
        """Whether the network is now as small as it has to be."""


class Cycle:
    """Without `fit`, the same rounds are one-shot pruning.

    The prior stays on the CPU: its updates are many small steps, each waiting for the last.
    """

    def __init__(
        self,
        prior: Prior,
        parts: Parts,
        policy: Policy,
        rounds: int,
        *,
        fit: Callable[[int], None] | None = None,
        share: Callable[[Iterable[Tensor]], None] | None = None,
    ) -> None:
        """`fit` trains for a round, counted from 1. `share` gives all ranks the first's tensors."""
        self.prior, self.parts, self.policy, self.rounds = prior, parts, policy, rounds
        self._fit, self._share, self.done = fit, share, 0

    def run(self) -> Iterator[CycleReport]:
        """The rounds that are left. Each report comes when a checkpoint may be saved."""
        while self.done < self.rounds:
            number = self.done + 1
            if self._fit is not None:
                self._fit(number)
            report = self._prune(number)
            # A measured size, such as latency, is known only after the cut, so the last may repeat.
            if number < self.rounds or report.alive.equal(report.measured) or self.policy.met():
                self.done = number
            yield report

    def state_dict(self) -> State:
        return self.prior.state_dict(prefix="prior.") | {"done": torch.tensor(self.done)}

    def load_state_dict(self, state: State) -> None:
        self.prior.load_state_dict(within(state, "prior"))
        self.done = int(state["done"])

    def _prune(self, number: int) -> CycleReport:
        prior = self.prior
        values = self.parts.values().detach().to("cpu", copy=True)
        curvature = self.parts.curvature(number)
        alive = self.policy.decide(values, curvature, number / self.rounds)
        members, variance = prior.sum(torch.ones_like(values)), prior.variance()
        measured = prior.alive.clone()
        prior.alive.copy_(alive)
        if self._share is not None:
            self._share(prior.buffers())
        self.parts.cut(number)
        return CycleReport(
            number,
            gate=(prior.sum(values.square()) / members).sqrt(),
            curvature=prior.sum(curvature) / members,
            variance=variance,
            entropy=entropy(variance, prior.threshold),
            measured=measured,
            alive=prior.alive.clone(),
        )
