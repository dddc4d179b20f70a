"""Meeting a budget without tuning: temperatures rise until enough groups lose their entropy.

A gate reaches zero when `w^2 h <= T`, so with `T = tau * cost` a group goes when it is worth
less than it costs. Each limit has its own `tau`, found by bisection at every cycle.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from bayesnas.bayes.priors import Prior, Rounding
from bayesnas.bayes.quota import Quota
from bayesnas.bayes.updates import entropy
from bayesnas.errors import UserError

_LOG_TAUS = [step / 16 for step in range(-14 * 16, 4 * 16)]  # powers of ten
_MOST_REPRIEVES = 8
_SOFT_SLACK = 0.05  # the share of a budget that soft quotas may leave unused


@dataclass
class Limit:
    """A bound on one measure. `size` and `costs` take the mask of the groups that are alive."""

    name: str
    size: Callable[[Tensor], float]
    costs: Callable[[Tensor], Tensor]
    target: float
    slack: float = 1.0  # the share of the target that may be left unused
    geometric: bool = False  # whether each cycle takes the same share of what is left
    decimals: int = 0  # in messages

    def share(self, everything: Tensor) -> float:
        """How much of what the groups add to the size there is room for."""
        base = self.size(~everything)
        return (self.target - base) / max(self.size(everything) - base, 1e-9)

    def scheduled(self, dense: float, progress: float) -> float:
        if self.geometric:
            return self.target * max(dense / self.target, 1) ** (1 - progress)
        return self.target + max(dense - self.target, 0) * (1 - progress) ** 2


class Absolute(float):
    """A budget that is never a fraction, such as 0.2 milliseconds."""


def resolve(limit: float, dense: float) -> float:
    """A budget up to 1 is a fraction of the dense size."""
    return limit * dense if limit <= 1 and not isinstance(limit, Absolute) else limit


class Planning(Protocol):
    def __call__(self, curvature: Tensor) -> Tensor | None:
        """The groups of the best network within the limits, if there is one."""

    def cheapest(self) -> Tensor: ...


class Controller(nn.Module):
    """Decides which groups stay, so that each size falls to its target along a schedule."""

    core: Tensor  # a connected set within the budget; it is never pruned, so one always exists

    def __init__(
        self,
        prior: Prior,
        limits: Sequence[Limit],
        members: Tensor,
        quotas: Sequence[Quota] = (),
        planner: Planning | None = None,
    ) -> None:
        """`members` counts each group's gates. Refuses a budget that cannot be met.

        `quotas` give way where the network could not otherwise be connected within the limits.
        A `planner` replaces the greedy choice of the network that is kept in the end.
        """
        super().__init__()
        self.prior, self.limits, self.members, self.quotas = prior, limits, members, quotas
        everything = torch.ones_like(prior.alive)
        self.dense = [limit.size(everything) for limit in limits]
        self._planner = planner
        least = planner.cheapest() if planner else self._core_at(torch.zeros_like(members), 0)
        self.register_buffer("core", least)
        for limit in limits:
            if limit.size(least) > limit.target:
                allowed, smallest = (
                    f"{size:,.{limit.decimals}f}" for size in (limit.target, limit.size(least))
                )
                raise UserError(
                    f"budget.{limit.name} allows {allowed}, but the smallest network "
                    f"has {smallest}: raise it to at least that."
                )

    def decide(self, curvature: Tensor, progress: float) -> Tensor:
        """Update the prior from the curvature of gates at 1, and return the groups that stay.

        At `progress` 1 the targets are met.
        """
        plan = None
        rivals = any((quota.counts(self.prior.alive) > quota.most).any() for quota in self.quotas)
        if progress < 1 and (rivals or self._planner):
            # Rivals for one place all count towards the size for now. That must not cost the
            # groups that would stay if this cycle were the last.
            plan = self.decide(curvature, 1)
        prior, ones = self.prior, torch.ones_like(curvature)
        prices = torch.zeros_like(prior.switch)
        mean = prior.sum(curvature) / self.members
        ration = partial(self._ration, mean, [quota.scheduled(progress) for quota in self.quotas])
        for limit, target in zip(self.limits, self._targets(progress), strict=True):
            prices = self._raise_prices(prices, limit, target, curvature, ration)
        prices, placed = ration(prices)
        temperature = prior.temperatures(prices)
        prior.omega, prior.switch = prior.settled(ones, curvature, temperature)

        worth = prior.sum(curvature).double() / (self.members * temperature + 1e-30)
        order = prior.attainable(worth).argsort(stable=True)
        uncertain = placed & (entropy(prior.variance()) > 0)
        order = order[uncertain[order].argsort(stable=True)]
        if progress == 1 and self._planner and (best := self._planner(mean)) is not None:
            self.core = best.clone()
            return best
        return self.admit(order[prior.alive[order]], progress, mean, plan)

    def _ration(
        self, curvature: Tensor, quotas: Sequence[Quota], prices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Add what each overfull pool charges for a place, and say which groups get one."""
        placed = self.prior.alive
        for quota in quotas:
            merit = curvature - prices
            best = quota.best(merit, placed)
            prices, placed = prices + quota.price(merit, placed & ~best), best
        return prices, placed

    def _raise_prices(
        self,
        prices: Tensor,
        limit: Limit,
        target: float,
        curvature: Tensor,
        ration: Callable[[Tensor], tuple[Tensor, Tensor]],
    ) -> Tensor:
        prior, ones = self.prior, torch.ones_like(curvature)
        costs = limit.costs(prior.alive).to(prices) / self.members
        if limit.size(ration(prices)[1]) <= target or not costs.any():
            return prices
        # In these units the answer lies near tau = 1, whatever the scale of the loss.
        costs *= curvature.max().clamp(min=1e-20) / costs[costs > 0].min()

        def met(log_tau: float) -> bool:
            raised, placed = ration(prices + 10**log_tau * costs)
            _, switch = prior.settled(ones, curvature, prior.temperatures(raised))
            return limit.size(placed & (entropy(prior.variance(switch)) > 0)) <= target

        index = min(bisect_left(_LOG_TAUS, True, key=met), len(_LOG_TAUS) - 1)
        return prices + 10 ** _LOG_TAUS[index] * costs

    def admit(
        self, worst_first: Tensor, progress: float, curvature: Tensor, plan: Tensor | None = None
    ) -> Tensor:
        """Keep the `plan` or a connected core, then the best groups for as long as they fit."""
        kept = self.prior.skeleton(worst_first) if plan is None else plan
        if self.over_budget(kept):
            cores = partial(self._core_at, curvature)
            index = bisect_left(_LOG_TAUS, True, key=lambda tau: not self.over_budget(cores(tau)))
            kept = cores(_LOG_TAUS[min(index, len(_LOG_TAUS) - 1)])
        if self.over_budget(kept):
            kept = self.core.clone()
        self.core = kept.clone()
        filled = self._grown(kept, worst_first, progress, self.quotas)
        firm = [quota for quota in self.quotas if not quota.soft]
        if len(firm) < len(self.quotas) and self._falls_short(filled, _SOFT_SLACK):
            return self._grown(filled, worst_first, progress, firm)
        return filled

    def _grown(
        self, kept: Tensor, worst_first: Tensor, progress: float, quotas: Sequence[Quota]
    ) -> Tensor:
        targets = self._targets(progress)
        caps = [max(t, limit.size(kept)) for limit, t in zip(self.limits, targets, strict=True)]
        places = [q.scheduled(progress).most.maximum(q.counts(kept)) for q in quotas]

        def fits(alive: Tensor) -> bool:
            sizes = zip((limit.size(alive) for limit in self.limits), caps, strict=True)
            counts = zip((quota.counts(alive) for quota in quotas), places, strict=True)
            return all(a <= b for a, b in sizes) and all((a <= b).all() for a, b in counts)

        roundings, best = self.prior.roundings(worst_first), worst_first.flip(0)
        for _ in range(_MOST_REPRIEVES):
            refused: list[Tensor] = []
            filled = kept
            for rounded in roundings:
                if fits(rounded(filled)):
                    filled = self._fill(filled, best, rounded, fits, refused)
                    if not self._falls_short(filled):
                        return self.prior.tidy(filled)
            # What goes is gone for good, so a large group stays if nothing else could use its room.
            trials = (kept.index_fill(0, group, True) for group in refused)
            if (reprieved := next((t for t in trials if fits(roundings[-1](t))), None)) is None:
                break
            kept = reprieved
        return self.prior.tidy(filled)

    def _fill(
        self,
        kept: Tensor,
        best: Tensor,
        rounded: Rounding,
        fits: Callable[[Tensor], bool],
        refused: list[Tensor],
    ) -> Tensor:
        """Add each of `best` in turn if it fits. `refused` gets those that do not."""

        def overflows(last: int) -> bool:
            return not fits(rounded(kept.index_fill(0, best[: last + 1], True)))

        while True:
            # What rounding brings in anyway need not be searched for.
            kept = wider if fits(rounded(wider := kept | rounded(kept))) else kept.clone()
            if not len(best := best[~kept[best]]):
                return rounded(kept)
            count = 0 if overflows(0) else bisect_left(range(len(best)), True, 1, key=overflows)
            kept[best[:count]] = True
            if len(best := best[count:]):
                refused.append(best[0])
                best = best[~self.prior.alike(best, best[0])]

    def _targets(self, progress: float) -> list[float]:
        pairs = zip(self.limits, self.dense, strict=True)
        return [limit.scheduled(dense, progress) for limit, dense in pairs]

    def _falls_short(self, alive: Tensor, slack: float | None = None) -> bool:
        short = [
            limit.size(alive) < (1 - (slack or limit.slack)) * limit.target for limit in self.limits
        ]
        return bool(short) and all(short)

    def over_budget(self, alive: Tensor) -> bool:
        return any(limit.size(alive) > limit.target for limit in self.limits)

    def _core_at(self, curvature: Tensor, log_tau: float) -> Tensor:
        """The connected set of most worth less cost. As `tau` grows it becomes the cheapest."""
        alive, costs = self.prior.alive, torch.zeros(len(curvature), dtype=torch.float64)
        for limit in self.limits:
            costs += limit.costs(alive).to(costs) / limit.target
        least = costs[costs > 0].min() if costs.any() else 1
        merit = curvature / curvature.max().clamp(min=1e-20) - 10**log_tau * costs / least
        order = merit.argsort(stable=True)
        return self.prior.skeleton(order[alive[order]])


def keep_uncertain(prior: Prior) -> Tensor:
    """Without a budget: the groups of positive entropy, and any that hold the network together."""
    variance = prior.variance()
    order = variance.argsort(stable=True)
    uncertain = entropy(variance, prior.threshold) > 0
    return prior.tidy(uncertain | prior.skeleton(order[prior.alive[order]]))
