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
SIZE_POWER = 2


class Packing:
    """The `quota` gives way if nothing fits with it."""

    def __init__(
        self, prior: Prior, decisions: Sequence[Decision], limits: Sequence[Limit], quota: Quota
    ) -> None:
        self._prior, self._decisions, self._limits, self._quota = prior, decisions, limits, quota
        self._count = sum(len(decision.options) for decision in decisions)

    def __call__(self, curvature: Tensor) -> Tensor | None:
        """Of the groups that are alive."""
        alive, merits = self._prior.alive, curvature.double().numpy().copy()
        decisions = [
            d._replace(options=[o for o in d.options if alive[o]]) for d in self._decisions
        ]
        costs, room = self._costs()
        sizes = (costs / [limit.target for limit in self._limits]).sum(1)
        for own in (decision.options for decision in self._decisions):
            merits[own] *= (1 + sizes[own] / (sizes[own].mean() or 1)) ** SIZE_POWER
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
        merits = -(costs / [limit.target for limit in self._limits]).sum(1)
        return self._mask(best_selection(self._decisions, list(merits), costs[:, :0], room[:0]))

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
