"""A repaired network of any size, from one measurement."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from bayesnas.bayes.budget import Controller, Limit
from bayesnas.bayes.units import UnitPrior
from bayesnas.compress.limits import counted_limit
from bayesnas.compress.settings import CompressSettings
from bayesnas.surgery.prunable import Prunable
from bayesnas.surgery.survey import Survey


@dataclass(frozen=True)
class Curve:
    """It holds until `network` trains or is cut. Shares are of the dense network's MACs.

    `place` gives all ranks the first one's weights.
    """

    network: Prunable
    survey: Survey
    prior: UnitPrior
    settings: CompressSettings
    place: Callable[[nn.Module], None]

    @cached_property
    def least(self) -> float:
        return self.network.share(self._controller([self._limit(1)]).core)

    def at(self, share: float) -> Prunable:
        """The best network within `share`, which must be at least `least`."""
        return self.within([self._limit(share)])

    def within(self, limits: Sequence[Limit]) -> Prunable:
        smaller = copy.copy(self.network)
        smaller.cut(self._controller(limits).decide(self.survey.importance, 1), self.survey.repair)
        self.place(smaller.model)
        return smaller

    def _limit(self, share: float) -> Limit:
        macs = round(share * float(self.network.macs(torch.ones_like(self.network.keep))), 3)
        return counted_limit("macs", macs, self.network, self.settings)

    def _controller(self, limits: Sequence[Limit]) -> Controller:
        prior = copy.deepcopy(self.prior)
        prior.alive.copy_(self.network.keep)  # the cycle may already have chosen its own cut
        return Controller(prior, limits, prior.members())
