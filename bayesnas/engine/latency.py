"""Latency as a size that a budget can bound."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bayesnas.engine.hardware import Hardware
from bayesnas.graph.latency import milliseconds
from bayesnas.task import Batch

MARGIN = 1.02  # so that a second measurement is under the budget too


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
    ) -> None:
        """`present` gives the groups that are alive, and `build` the network of some groups."""
        self._work, self._present, self._build = work, present, build
        self._reference, self._inputs, self._hardware = dense, inputs, hardware
        self.dense, least_time = self._timed(least)
        self._least = float(work(least)), least_time
        self._timed_groups, self._now = present().clone(), (float(work(present())), self.dense)

    def __call__(self, alive: Tensor) -> float:
        if not (present := self._present()).equal(self._timed_groups):
            reference, own = self._timed(present)
            self._timed_groups = present.clone()
            self._now = float(self._work(present)), MARGIN * self.dense * own / reference
        (least_work, least_time), (work, time) = self._least, self._now
        share = (float(self._work(alive)) - least_work) / max(work - least_work, 1)
        return least_time + share * max(time - least_time, 0)

    def _timed(self, alive: Tensor) -> list[float]:
        with self._hardware.autocast():
            times = torch.tensor(milliseconds([self._reference, self._build(alive)], self._inputs))
        self._hardware.share([times])
        return times.tolist()
