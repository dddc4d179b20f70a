"""The search for the smallest network whose score is within `budget.drop` of the dense one's."""

from collections.abc import Callable
from math import sqrt

import torch

from bayesnas.compress.curve import Curve
from bayesnas.engine.observer import State, within
from bayesnas.surgery.prunable import Prunable

# The search ends when a share that passes is within this factor of one that fails.
CLOSE, CLOSE_WITH_TRAINING = 1.03, 1.2


class DropSearch:
    """Halves the MACs until a network fails, and then bisects. Checkpoints hold its state.

    `best` is the smallest network that has passed, and `trying` the share that is in training.
    """

    def __init__(self, dense: Callable[[], Prunable], passes: Callable[[Prunable], bool]) -> None:
        self._dense, self._passes = dense, passes
        self.best: Prunable | None = None
        self.trying: float | None = None
        self._passing, self._failing, self._least = 1.0, 0.0, 0.0

    def along(self, curve: Curve) -> None:
        """Without training. What fails here may pass with it."""
        self._least = curve.least
        while share := self._next(CLOSE):
            self._judge(share, curve.at(share))
        self._failing, self.trying = 0.0, None

    def next_training(self) -> float | None:
        self.trying = self._next(CLOSE_WITH_TRAINING)
        return self.trying

    def trained(self, network: Prunable) -> None:
        assert self.trying is not None
        self._judge(self.trying, network)

    def state_dict(self) -> State:
        if self.trying is None:
            return {}
        shares = self.trying, self._passing, self._failing, self._least
        best = self.best.state_dict() if self.best else {}
        state = {f"best.{key}": value for key, value in best.items()}
        return state | {"shares": torch.tensor(shares, dtype=torch.float64)}

    def load_state_dict(self, state: State, /) -> None:
        if "shares" in state:
            self.trying, self._passing, self._failing, self._least = state["shares"].tolist()
        if best := within(state, "best"):
            self.best = self._dense()
            self.best.load_state_dict(best)

    def _next(self, close: float) -> float | None:
        if self._passing <= close * max(self._failing, self._least):
            return None
        if self._failing:
            return sqrt(self._passing * self._failing)
        return max(self._passing / 2, self._least)

    def _judge(self, share: float, network: Prunable) -> None:
        if self._passes(network):
            self.best, self._passing = network, min(share, network.share(network.keep))
        else:
            self._failing = share
