"""A repaired network of any size, from one measurement."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from bayesnas.bayes.budget import Controller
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
        return self.network.share(self._controller(1).core)

    def at(self, share: float) -> Prunable:
        """The best network within `share`, which must be at least `least`."""
        smaller = copy.copy(self.network)
        smaller.cut(self._controller(share).decide(self.survey.importance, 1), self.survey.repair)
        self.place(smaller.model)
        return smaller

    def _controller(self, share: float) -> Controller:
        network, prior = self.network, copy.deepcopy(self.prior)
        prior.alive.copy_(network.keep)  # the cycle may already have chosen its own cut
        macs = round(share * float(network.macs(torch.ones_like(network.keep))), 3)
        limit = counted_limit("macs", macs, network, self.settings)
        return Controller(prior, [limit], prior.members())
