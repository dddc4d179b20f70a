"""Which operations of a search space depend on which."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple


class Arc(NamedTuple):
    """An operation, by the nodes that it joins. `edge` tells apart edges between the same two."""

    source: int
    target: int
    edge: int = 0


@dataclass
class Topology:
    """Arcs come after all that enter their source. Sets of arcs are sets of their positions."""

    arcs: Sequence[Arc]
    inputs: Sequence[int]
    outputs: Sequence[int]
    optional: Collection[int] = ()  # the inputs and outputs that may be left unconnected
    # For an edge that lies in an arc: that arc, and whether it needs one of the edge's own.
    nested: Mapping[int, tuple[int, bool]] = field(default_factory=dict)

    @property
    def edges(self) -> list[Arc]:
        return list(dict.fromkeys(self.arcs))

    def useful(self, alive: Iterable[int]) -> set[int]:
        """The arcs on some path from an input to an output."""
        fed, forward = set(self.inputs), []
        for index in sorted(self._whole(set(alive))):
            if self.arcs[index].source in fed:
                fed.add(self.arcs[index].target)
                forward.append(index)
        needed, useful = set(self.outputs), set()
        for index in reversed(forward):
            if self.arcs[index].target in needed:
                needed.add(self.arcs[index].source)
                useful.add(index)
        return useful

    def _whole(self, arcs: set[int]) -> set[int]:
        """Without those that lie in an arc that is gone, or have lost an edge that they need."""
        while self.nested:
            edges = {self.arcs[index].edge for index in arcs}
            orphaned = {edge for edge, (parent, _) in self.nested.items() if parent not in arcs}
            hollow = {
                arc for edge, (arc, needs) in self.nested.items() if needs and edge not in edges
            }
            left = {index for index in arcs - hollow if self.arcs[index].edge not in orphaned}
            if left == arcs:
                break
            arcs = left
        return arcs

    def connected(self, alive: Iterable[int]) -> bool:
        """Whether every input reaches an output, and every output is reached."""
        arcs = [self.arcs[index] for index in self.useful(alive)]
        ends = {arc.source for arc in arcs} | {arc.target for arc in arcs}
        return ends.union(self.optional).issuperset([*self.inputs, *self.outputs])

    def skeleton(self, worst_first: Sequence[int]) -> set[int]:
        """Drop arcs in this order wherever the graph stays connected, and return the rest."""
        if self.connected(()):
            return set()
        kept = set(worst_first)
        for index in worst_first:
            if self.connected(kept - {index}):
                kept.remove(index)
        return kept

    def bottlenecks(self, worth: Sequence[float]) -> list[float]:
        """For each arc, the worth of the weakest arc on the best path through it."""
        reaching, leaving = dict.fromkeys(self.inputs, inf), dict.fromkeys(self.outputs, inf)
        pairs = list(zip(self.arcs, worth, strict=True))
        for (source, target, _), own in pairs:
            reaching[target] = max(reaching.get(target, -inf), min(own, reaching[source]))
        for (source, target, _), own in reversed(pairs):
            leaving[source] = max(leaving.get(source, -inf), min(own, leaving[target]))
        return [min(own, reaching[arc.source], leaving[arc.target]) for arc, own in pairs]
