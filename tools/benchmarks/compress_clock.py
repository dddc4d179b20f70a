"""Training whose schedule follows a clock, so that the faster of two methods takes more steps."""

from contextlib import contextmanager
from itertools import count

from bayesnas.engine.trainer import Trainer
from bayesnas.kernels.cpu_products import fast_products, has_large_matrix
from bayesnas.modules import start_training


class Stopwatch:
    def __init__(self, now, allowance=None):
        self._now, self._began, self.allowance = now, now(), allowance

    @property
    def elapsed(self):
        return self._now() - self._began

    @contextmanager
    def paused(self):
        before = self._now()
        yield
        self._began += self._now() - before


class TimedTrainer(Trainer):
    """`step` is only a place in the schedule, and `taken` counts the steps.

    Each stretch of the schedule gets its share of the time that is left, so whatever is done
    between the stretches is paid for in steps.
    """

    def __init__(self, *arguments, watch):
        super().__init__(*arguments)
        self.watch, self.taken, self._endless = watch, 0, self._epochs()

    def train(self, until=None, after_step=None):
        first, until = self.step, self.total if until is None else until
        if until <= first:
            return
        parameters, began = self.parameters, self.watch.elapsed
        seconds = (self.watch.allowance - began) * (until - first) / (self.total - first)
        start_training(self.model, self.stage.holds_norms)
        large = has_large_matrix(self.model)
        while (spent := self.watch.elapsed - began) < seconds:
            self.step = first + int((until - first) * spent / seconds)
            batch = next(self._endless)
            with fast_products(large):
                self._update(batch, parameters)
            if after_step is not None:
                after_step()
            self.taken += 1
        self.step = until
        self._check_finite()
        self._recent.clear()

    def _epochs(self):
        for epoch in count():
            self.seed(0, epoch)
            for raw in self.stage.batches:
                yield self.task.load(raw, self.hardware.device)
