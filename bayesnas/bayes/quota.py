"""Limits on how many groups of a pool may stay."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Quota:
    """`pool` has each group's pool, or `len(most)` for a group that is in none."""

    pool: Tensor
    most: Tensor
    soft: bool = False  # whether it gives way where a budget would otherwise go unused

    def counts(self, alive: Tensor) -> Tensor:
        return self.pool[alive].bincount(minlength=len(self.most) + 1)[:-1]

    def scheduled(self, progress: float) -> "Quota":
        """Rounded up, so that the last rivals meet when they have trained longest."""
        excess = (self.counts(self.pool >= 0) - self.most).clamp(min=0)
        return replace(self, most=self.most + (excess * (1 - progress) ** 2).ceil().long())

    def best(self, merit: Tensor, alive: Tensor) -> Tensor:
        """Those of `alive` that have a place in their pool."""
        order = merit.masked_fill(~alive, -torch.inf).argsort(descending=True, stable=True)
        order = order[self.pool[order].argsort(stable=True)]
        pools, rank = self.pool[order], torch.empty_like(order)
        rank[order] = torch.arange(len(order)) - torch.searchsorted(pools, pools)
        return alive & (rank < functional.pad(self.most, (0, 1), value=len(order))[self.pool])

    def price(self, merit: Tensor, losers: Tensor) -> Tensor:
        """For each group, the least charge on its pool that leaves the `losers` without merit."""
        prices = merit.new_zeros(len(self.most) + 1)
        return prices.scatter_reduce(0, self.pool[losers], merit[losers], "amax")[self.pool]
