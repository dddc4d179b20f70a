"""The samples of one output that networks are fitted to, or scored on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bayesnas.identify.equations.networks import MathNets


@dataclass
class Rows:
    """Samples of one output: `features` is `[monomials, rows]`, and `count` what they stand for."""

    features: Tensor
    targets: Tensor
    count: int

    @property
    def spread(self) -> float:
        """The targets' standard deviation, kept above zero."""
        return max(float(self.targets.std()), 1e-6 * float(self.targets.abs().mean()), 1e-50)

    def part(self, rows: Tensor | slice) -> "Rows":
        targets = self.targets[rows]
        return Rows(self.features[:, rows].contiguous(), targets, len(targets))

    def compressed(self) -> "Rows":
        """Few rows, on which every polynomial has the same mean squared error as on these."""
        triangle = torch.linalg.qr(torch.cat([self.features, self.targets[None]]).T, mode="r").R
        columns = triangle.T * (len(triangle) / len(self.targets)) ** 0.5
        return Rows(columns[:-1].contiguous(), columns[-1], self.count)

    def errors(self, networks: MathNets) -> Tensor:
        """Each network's mean squared error; infinite if it leaves an operation's domain."""
        errors = (networks(self.features) - self.targets).square().mean(1)
        return errors.nan_to_num(torch.inf, torch.inf)
