"""What sets the size of a search or a compression: a budget, or a fixed penalty."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from bayesnas.bayes.budget import Controller, Limit, Planning, keep_uncertain
from bayesnas.bayes.priors import Prior
from bayesnas.bayes.quota import Quota
from bayesnas.engine.cycle import Policy
from bayesnas.engine.observer import State
from bayesnas.settings import Pruning


class PenaltyPolicy(Policy, Protocol):
    """For networks that train by gradient steps, each followed by one on the penalty."""

    def step_length(self, prior: Prior, decay: float, steps: float) -> Tensor | float:
        """`decay` is the learning rate's share of its peak, and `steps` the length of a round."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, /) -> None: ...


class MeetBudget:
    """Tempers the prior until the network is within `limits`. The gates must be at 1."""

    def __init__(
        self,
        prior: Prior,
        limits: Sequence[Limit],
        pull: float,
        quotas: Sequence[Quota] = (),
        planner: Planning | None = None,
    ) -> None:
        self.controller = Controller(prior, limits, prior.members(), quotas, planner)
        self._pull = pull

    def decide(self, values: Tensor, curvature: Tensor, progress: float) -> Tensor:
        return self.controller.decide(curvature, progress)

    def met(self) -> bool:
        return not self.controller.over_budget(self.controller.prior.alive)

    def step_length(self, prior: Prior, decay: float, steps: float) -> Tensor | float:
        """A share of the Newton step `T / h`, which is 1 less the variance. A gradient step would
        depend on the loss's scale, and can drive a whole network to zero.
        """
        return self._pull / max(steps, 1) * (1 - prior.switch)

    def state_dict(self) -> State:
        return {"core": self.controller.core}

    def load_state_dict(self, state: State, /) -> None:
        self.controller.core = state["core"]


class FixedPenalty:
    """The published algorithm, for values whose peak learning rate is `lr`."""

    def __init__(self, prior: Prior, settings: Pruning, lr: float) -> None:
        self._prior, self._temperature = prior, settings.noise_variance
        # Momentum lengthens the loss's steps, and the penalty's must match.
        self._peak = (settings.lambda_ or 0) * lr / (1 - settings.momentum)

    def decide(self, values: Tensor, curvature: Tensor, progress: float) -> Tensor:
        self._prior.update(values, curvature, self._temperature)
        return keep_uncertain(self._prior)

    def met(self) -> bool:
        return True

    def step_length(self, prior: Prior, decay: float, steps: float) -> Tensor | float:
        return self._peak * decay

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State, /) -> None:
        """All its state is the prior's."""
