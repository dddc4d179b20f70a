"""Latency as a size that a budget can bound."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bayesnas.bayes.budget import resolve
from bayesnas.engine.hardware import Hardware
from bayesnas.graph.latency import milliseconds
from bayesnas.task import Batch

MARGIN = 1.02  # so that a second measurement is under the budget too
# Where timing is dear, it waits for this fall in the estimate, or until the budget is this near.
FALL, NEAR = 0.7, 0.8
REPEATS = 3  # of each such timing, since a wrong one costs another network
WIDER_MARGIN = 1.04  # what is timed then runs outside this process, with other threads and memory


class Latency:
    """Milliseconds a batch for any set of groups.

    The smallest network and the present one are timed, each against the dense one so that the
    machine's load cancels. Between them, time follows `work`, a sum of the parts' own times.
    """

    def __init__(
        self,
        work: Callable[[Tensor], float | Tensor],
        present: Callable[[], Tensor],
        build: Callable[[Tensor], nn.Module],
        *,
        dense: nn.Module,
        least: Tensor,
        inputs: Batch,
        hardware: Hardware,
        sparing_for: float | None = None,
    ) -> None:
        """`present` gives the groups that are alive, and `build` the network of some groups.

        If `build` is slow, `sparing_for` a budget times only the networks that matter to it.
        """
        self._budget = sparing_for
        self._repeats, self._margin = (REPEATS, WIDER_MARGIN) if sparing_for else (1, MARGIN)
        self._work, self._present, self._build = work, present, build
        self._reference, self._inputs, self._hardware = dense, inputs, hardware
        self.dense, least_time = self._timed(least)
        self._least = float(work(least)), least_time
        self._timed_groups, self._now = present().clone(), (float(work(present())), self.dense)

    def __call__(self, alive: Tensor) -> float:
        if not (present := self._present()).equal(self._timed_groups) and self._due(present):
            reference, own = self._timed(present)
            self._timed_groups = present.clone()
            self._now = float(self._work(present)), self._margin * self.dense * own / reference
        return self._estimate(alive)

    def _due(self, present: Tensor) -> bool:
        if self._budget is None:
            return True
        near = resolve(self._budget, self.dense) / NEAR
        return self._estimate(present) <= max(FALL * self._now[1], near)

    def _estimate(self, alive: Tensor) -> float:
        (least_work, least_time), (work, time) = self._least, self._now
        share = (float(self._work(alive)) - least_work) / max(work - least_work, 1)
        return least_time + share * max(time - least_time, 0)

    def _timed(self, alive: Tensor) -> list[float]:
        with self._hardware.autocast():
            models = [self._reference, self._build(alive)]
            rounds = [milliseconds(models, self._inputs) for _ in range(self._repeats)]
        times = torch.tensor(rounds).amin(0)
        self._hardware.share([times])
        return times.tolist()
