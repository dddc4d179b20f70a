"""The prior of a compression: a gate for each channel, head, feature and residual branch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bayesnas.bayes.groups import Groups
from bayesnas.bayes.priors import Prior, Rounding


class UnitPrior(Prior):
    """`legalise` is `Prunable.legalise`, and `layers` has the units of each of its groups."""

    def __init__(
        self,
        layers: Sequence[Tensor],
        legalise: Callable[[Tensor, Tensor, int], Tensor],
        multiple: int,
    ) -> None:
        count = sum(map(len, layers))
        super().__init__(Groups.spanning([count]))
        self.multiple, self._layer = multiple, torch.empty(count, dtype=torch.long)
        for index, units in enumerate(layers):
            self._layer[units] = index
        # A copy of the prior shares a plain function, but would copy a method's whole network.
        self._legalise = lambda keep, scores, multiple: legalise(keep, scores, multiple)

    def settled(
        self, weight: Tensor, curvature: Tensor, temperature: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Lone gates have the fixed point in closed form."""
        tempered = self._tempered(curvature, temperature)
        switch = (weight.square() - 1 / tempered).clamp(min=0)
        return (tempered / (1 + switch * tempered)).sqrt(), switch

    def skeleton(self, worst_first: Tensor) -> Tensor:
        return self.roundings(worst_first)[-1](torch.zeros_like(self.alive))

    def roundings(self, worst_first: Tensor) -> list[Rounding]:
        """To `multiple`, then to its half, and so on down to 1."""
        rank = torch.zeros_like(self.switch)
        rank[worst_first] = torch.arange(1.0, len(worst_first) + 1)
        multiples = [self.multiple >> shift for shift in range(self.multiple.bit_length())]
        return [partial(self._legalise, scores=rank, multiple=step) for step in multiples]

    def alike(self, groups: Tensor, group: Tensor) -> Tensor:
        return self._layer[groups] == self._layer[group]
