"""A repaired network of any size, from one measurement."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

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

    @property
    def least(self) -> float:
        network = self.network
        fewest = network.legalise(
            torch.zeros_like(network.keep), -network.macs.marginal(network.keep)
        )
        return network.share(fewest)

    def at(self, share: float) -> Prunable:
        """The best network within `share`, which must be at least `least`."""
        prior, smaller = copy.deepcopy(self.prior), copy.copy(self.network)
        macs = round(share * float(smaller.macs(torch.ones_like(smaller.keep))), 3)
        limit = counted_limit("macs", macs, smaller, self.settings)
        keep = Controller(prior, [limit], prior.members()).decide(self.survey.importance, 1)
        smaller.cut(keep, self.survey.repair)
        self.place(smaller.model)
        return smaller
