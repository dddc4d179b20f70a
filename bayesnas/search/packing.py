"""The best network that fits a budget, in a model whose choices form no cells."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bayesnas.bayes.budget import Limit
from bayesnas.bayes.knapsack import Decision, best_selection
from bayesnas.bayes.priors import Prior
from bayesnas.bayes.quota import Quota

# Among candidates that train together, the small ones learn first and take most of the curvature.
SIZE_ODDS = 100  # for a decision's largest candidate, against one that costs nothing
SLIGHT = 1e-3  # of the mean; merits above it add up as logarithms, so no one layer outbids the rest


class Packing:
    """The `quota` gives way if nothing fits with it."""

    def __init__(
        self, prior: Prior, decisions: Sequence[Decision], limits: Sequence[Limit], quota: Quota
    ) -> None:
        self._prior, self._decisions, self._limits, self._quota = prior, decisions, limits, quota
        self._count = sum(len(decision.options) for decision in decisions)

    def __call__(self, curvature: Tensor) -> Tensor | None:
        """Of the groups that are alive."""
        alive, (costs, room) = self._prior.alive, self._costs()
        decisions = [
            d._replace(options=[o for o in d.options if alive[o]]) for d in self._decisions
        ]
        merits = self._merits(curvature, costs)
        for decision in decisions:
            # An option's merit already covers what lies in it, so that can only fall short.
            if decision.parent is not None and decision.options:
                merits[decision.parent] -= np.sort(merits[decision.options])[-decision.most :].sum()
        pools = np.equal.outer(
            self._quota.pool[: self._count].numpy(), range(len(self._quota.most))
        )
        for rows, most in (np.hstack([costs, pools]), [*room, *self._quota.most]), (costs, room):
            if (found := best_selection(decisions, list(merits), rows, np.array(most))) is not None:
                return self._mask(found)
        return None

    def cheapest(self) -> Tensor:
        costs, room = self._costs()
        merits = list(-self._sizes(costs))
        return self._mask(best_selection(self._decisions, merits, costs[:, :0], room[:0]))

    def _merits(self, curvature: Tensor, costs: np.ndarray) -> np.ndarray:
        worth, sizes = curvature[: self._count].double().numpy().copy(), self._sizes(costs)
        for own in (decision.options for decision in self._decisions):
            worth[own] *= SIZE_ODDS ** (sizes[own] / (sizes[own].max() or 1))
        usual = worth[self._prior.alive[: self._count].numpy()].mean()
        return np.log1p(worth / (SLIGHT * usual or 1))

    def _sizes(self, costs: np.ndarray) -> np.ndarray:
        return (costs / [limit.target for limit in self._limits]).sum(1)

    def _costs(self) -> tuple[np.ndarray, np.ndarray]:
        """Every size is a sum over the options. A latency's terms change when it is timed again."""
        alone = torch.eye(self._count + 1, len(self._prior.alive), dtype=torch.bool)
        alone[-1] = False
        sizes = np.array([[limit.size(mask) for limit in self._limits] for mask in alone])
        return (sizes[:-1] - sizes[-1]).clip(0), [x.target for x in self._limits] - sizes[-1]

    def _mask(self, options: set[int] | None) -> Tensor:
        alive = torch.zeros_like(self._prior.alive)
        alive[list(options or ())] = True
        return self._prior.tidy(alive)
