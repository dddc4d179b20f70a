"""Which operations of a search space depend on which."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Arc(NamedTuple):
    """An operation, by the nodes that it joins. Nodes are numbered in order of computation."""

    source: int
    target: int


@dataclass
class Topology:
    """Arcs are listed in order of target. Sets of arcs are sets of their positions."""

    arcs: Sequence[Arc]
    inputs: Sequence[int]
    outputs: Sequence[int]

    @property
    def edges(self) -> list[Arc]:
        return list(dict.fromkeys(self.arcs))

    def useful(self, alive: Iterable[int]) -> set[int]:
        """The arcs on some path from an input to an output."""
        fed, forward = set(self.inputs), []
        for index in sorted(alive):
            if self.arcs[index].source in fed:
                fed.add(self.arcs[index].target)
                forward.append(index)
        needed, useful = set(self.outputs), set()
        for index in reversed(forward):
            if self.arcs[index].target in needed:
                needed.add(self.arcs[index].source)
                useful.add(index)
        return useful

    def connected(self, alive: Iterable[int]) -> bool:
        """Whether every input reaches an output, and every output is reached."""
        arcs = [self.arcs[index] for index in self.useful(alive)]
        sources, targets = {arc.source for arc in arcs}, {arc.target for arc in arcs}
        return sources.issuperset(self.inputs) and targets.issuperset(self.outputs)

    def skeleton(self, worst_first: Sequence[int]) -> set[int]:
        """Drop arcs in this order wherever the graph stays connected, and return the rest."""
        kept = set(worst_first)
        for index in worst_first:
            if self.connected(kept - {index}):
                kept.remove(index)
        return kept
