"""The time that a run has left, when its steps get faster as it is pruned."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from bayesnas.engine.observer import Stretch

LEAST_STEPS, LEAST_SECONDS, MOST_SECONDS = 3, 0.5, 120  # that a step's time is averaged over
FIXED_SHARE = 0.7  # of a step's time outside its passes: the loader's and most of the optimiser's


class Forecast:
    """`seconds_left` is None until enough steps have been timed."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._last = clock, clock()
        self._steps: deque[tuple[float, int]] = deque()
        self._stretches: Sequence[Stretch] = ()
        self._cycle_seconds = 0.0
        self.seconds_left: float | None = None

    def after_cycle(self, stretches: Sequence[Stretch]) -> None:
        """All the time since the last step went to the cycle."""
        now = self._clock()
        self._cycle_seconds, self._last, self._stretches = now - self._last, now, stretches
        self._steps.clear()

    def after_step(self, step: int, total: int) -> None:
        """The first step after a cycle only starts the clock: it also prepares new kernels."""
        self._last = now = self._clock()
        steps = self._steps
        if steps and step <= steps[-1][1]:  # another trial has begun
            steps.clear()
        steps.append((now, step))
        while len(steps) > LEAST_STEPS + 1 and now - steps[1][0] > MOST_SECONDS:
            steps.popleft()
        seconds, count = now - steps[0][0], step - steps[0][1]
        if step >= total:
            self.seconds_left = 0.0
        elif count >= LEAST_STEPS and seconds >= LEAST_SECONDS:
            stretches = self._stretches or [Stretch(total, 1.0, measures=False)]
            if stretches[0].timed:
                rest = max(seconds - _work(stretches, steps[0][1], step), 0) / count
                stretches = [x._replace(cost=x.cost + FIXED_SHARE * rest) for x in stretches]
            usual = seconds / (_work(stretches, steps[0][1], step) or count)
            cycles = sum(x.cost for x in stretches if x.measures and x.end >= step)
            cycles *= self._cycle_seconds / stretches[0].cost
            self.seconds_left = usual * _work(stretches, step, total) + cycles


def _work(stretches: Sequence[Stretch], start: int, end: int) -> float:
    work = 0.0
    for stretch in stretches:
        if (reached := min(stretch.end, end)) > start:
            work, start = work + (reached - start) * stretch.cost, reached
    return work
