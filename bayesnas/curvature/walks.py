"""Fitting a stream of batches to captures, each of which takes one size of batch."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bayesnas.curvature.diagonal import DiagonalWalk
from bayesnas.curvature.factored import FactoredWalk
from bayesnas.curvature.stream import Batches, Totals, inputs_of

Walk = DiagonalWalk | FactoredWalk
LEAST_VALUES = 2**20  # of activations; with fewer, starting the operators takes most of the time


class Walks:
    """A capture costs many batches' time, so batches are cut or filled to fit the first of their
    shape. If that one is tiny, later ones are joined, and captured once more.
    """

    def __init__(self, plan: Callable[[Tensor], Walk]) -> None:
        self._plan = plan
        self._walks: dict[torch.Size, Walk] = {}
        self._joined_size: dict[torch.Size, int] = {}
        self._grown: set[torch.Size] = set()

    def joined(self, batches: Batches) -> Iterator[tuple[Tensor]]:
        waiting: dict[torch.Size, list[Tensor]] = {}
        for inputs in map(inputs_of, batches):
            if (shape := inputs.shape[1:]) not in self._joined_size:
                yield (inputs,)
                continue
            # The caller may fill the same tensor again.
            waiting.setdefault(shape, []).append(inputs.clone())
            if sum(map(len, waiting[shape])) >= self._joined_size[shape]:
                yield (torch.cat(waiting.pop(shape)),)
        yield from ((torch.cat(parts),) for parts in waiting.values())

    def add(self, inputs: Tensor, totals: Totals) -> None:
        with torch.autocast(inputs.device.type, enabled=False):
            walk = self._walk_for(inputs)
            for part in inputs.split(walk.network.samples):
                filler = part[:1].expand(walk.network.samples - len(part), *part.shape[1:])
                walk.add(torch.cat([part, filler]) if len(filler) else part, len(part), totals)

    def _walk_for(self, inputs: Tensor) -> Walk:
        if (shape := inputs.shape[1:]) not in self._walks:
            network = self._walks.setdefault(shape, self._plan(inputs)).network
            if (size := LEAST_VALUES * network.samples // network.values) >= 2 * len(inputs):
                self._joined_size[shape] = size
        elif shape not in self._grown and len(inputs) >= self._joined_size.get(shape, torch.inf):
            self._walks[shape] = self._plan(inputs)
            self._grown.add(shape)
        return self._walks[shape]
