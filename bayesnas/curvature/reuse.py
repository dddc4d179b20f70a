"""Record a model once for each shape of batch, and join batches that are too small to be fast."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from bayesnas.curvature.diagonal import DiagonalWalk
from bayesnas.curvature.factored import FactoredWalk
from bayesnas.curvature.stream import Totals
from bayesnas.task import Batch

Walk = DiagonalWalk | FactoredWalk
LEAST_VALUES = 2**20  # of activations; with fewer, starting the operators takes most of the time
MOST_SHAPES = 32  # whose recordings are kept; text has a shape for each length


class WalkCache:
    def __init__(self, plan: Callable[[Batch], Walk]) -> None:
        self._plan = plan
        self._walks: dict[Hashable, Walk] = {}
        self._one_by_one = False
        self._least_samples = 1

    def add_all(self, batches: Iterable[Batch], totals: Totals) -> None:
        for batch in self._joined(batches):
            self._add(batch, totals)

    def _joined(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        waiting: list[Batch] = []
        for batch in batches:
            if waiting and not batch.joins(waiting[0]):
                yield Batch.joined(waiting)
                waiting = []
            waiting.append(batch)
            if sum(part.samples for part in waiting) >= self._least_samples:
                yield Batch.joined(waiting)
                waiting = []
        if waiting:
            yield Batch.joined(waiting)

    def _add(self, batch: Batch, totals: Totals) -> None:
        if self._one_by_one and batch.samples > 1:
            for row in range(batch.samples):
                self._add(batch.take([row]), totals)
            return
        walk = self._walks.get(key := batch.outline()) or self._plan(batch)
        if not walk.separates_samples:
            self._one_by_one, self._least_samples = True, 1
            self._add(batch, totals)
            return
        if walk.tape.reusable and len(self._walks) < MOST_SHAPES:
            size = LEAST_VALUES * batch.samples // walk.tape.values
            if not self._walks and not self._one_by_one and size >= 2 * batch.samples:
                self._least_samples = size
            self._walks[key] = walk
        walk.add(batch, totals)
