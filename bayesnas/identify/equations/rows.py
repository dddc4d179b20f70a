"""The samples of one output that networks are fitted to, or scored on."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bayesnas.identify.equations.networks import Jacobian, MathNets, Which


@dataclass
class Rows:
    """Samples of one output: `features` is `[monomials, rows]`, and `count` what they stand for.

    With `mixing`, `[rows, points]`, the features are at points, and a row is a weighted sum of the
    output at those, such as an integral.
    """

    features: Tensor
    targets: Tensor
    count: int
    mixing: Tensor | None = None
    noise: float = 0.0  # the mean squared error that noise alone would leave, if that is known

    @property
    def spread(self) -> float:
        """The targets' standard deviation, kept above zero."""
        return max(float(self.targets.std()), 1e-6 * float(self.targets.abs().mean()), 1e-50)

    def mixed(self, values: Tensor) -> Tensor:
        """From values where the features are, along the last axis, to values for the rows."""
        return values if self.mixing is None else values @ self.mixing.T

    def part(self, rows: Tensor | slice) -> "Rows":
        targets = self.targets[rows]
        if self.mixing is not None:
            return replace(self, targets=targets, count=len(targets), mixing=self.mixing[rows])
        return Rows(self.features[:, rows].contiguous(), targets, len(targets))

    def compressed(self) -> "Rows":
        """Few rows, on which every polynomial has the same mean squared error as on these."""
        both = torch.cat([self.mixed(self.features), self.targets[None]])
        triangle = torch.linalg.qr(both.T, mode="r").R
        columns = triangle.T * (len(triangle) / len(self.targets)) ** 0.5
        return Rows(columns[:-1].contiguous(), columns[-1], self.count)

    def errors(self, networks: MathNets) -> Tensor:
        """Each network's mean squared error; infinite if it leaves an operation's domain."""
        errors = (self.mixed(networks(self.features)) - self.targets).square().mean(1)
        return errors.nan_to_num(torch.inf, torch.inf)

    def linearised(
        self, networks: MathNets, weight: Tensor, which: Which, mask: Tensor
    ) -> tuple[Tensor, Jacobian]:
        """The residuals of the networks `which` at `weight`, and the Jacobian in `mask`."""
        outputs, slopes = networks.evaluate(weight, which, self.features)
        jacobian = Jacobian(slopes, self.features, mask)
        jacobian.matrix = self.mixed(jacobian.matrix)
        return self.targets - self.mixed(outputs), jacobian


def split(count: int, validation: float, seed: int) -> tuple[Tensor, Tensor]:
    """The rows to fit and those to hold out, in random order."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    held = min(max(round(validation * count), 2), count - 2)
    return order[held:], order[:held]
