"""How a supernet of blocks meets its budget."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import ceil

import torch
from torch import Tensor

from bayesnas.bayes.budget import Limit
from bayesnas.bayes.priors import Prior
from bayesnas.bayes.quota import Quota
from bayesnas.engine.policies import MeetBudget
from bayesnas.surgery.prunable import Prunable

# A channel between blocks costs less once their own have gone, and would be gone for good by then.
COST_POWER = 0.85
# Early in training, the curvature overrates the layers that work at many positions.
POSITIONS_POWER = 0.5
TIMED_BRANCHES = 0.5  # the share that a budget of latency keeps, as even a thin one takes time


def block_policy(
    network: Prunable, prior: Prior, limits: Sequence[Limit], pull: float
) -> MeetBudget:
    def prices(limit: Limit, keep: Tensor) -> Tensor:
        macs, params = network.macs.marginal(keep), network.params.marginal(keep)
        costs = (
            limit.costs(keep) if limit.name == "latency" else {"macs": macs}.get(limit.name, params)
        )
        return costs**COST_POWER * (macs / params.clamp(min=1)) ** POSITIONS_POWER

    pool = torch.ones(len(network.keep), dtype=torch.long)
    pool[branches := list(network.coupling.branches)] = 0
    quota = Quota(pool, torch.tensor([ceil(TIMED_BRANCHES * len(branches))]))
    timed = any(limit.name == "latency" for limit in limits)
    repriced = [replace(limit, costs=partial(prices, limit)) for limit in limits]
    return MeetBudget(prior, repriced, pull, [quota] * timed)
