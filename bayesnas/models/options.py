"""What a model's choices leave to be decided."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bayesnas.bayes.knapsack import Decision
from bayesnas.bayes.quota import Quota
from bayesnas.bayes.topology import Arc, Topology
from bayesnas.errors import UserError
from bayesnas.graph.cost import count_params
from bayesnas.models.choice import Choice, Edge, named_choices

EDGES_PER_WEIGHTLESS = 5


class Option(NamedTuple):
    """A candidate, in all the choices that share a decision."""

    decision: str
    candidate: str


class Options:
    """The groups of a search: every option, then every decision's own edge."""

    def __init__(self, model: nn.Module) -> None:
        first = _first_of_each_name(model)
        # A choice that stands alone is a cell of one edge.
        edges = {name: c.edge or Edge(name, 0, 1, is_output=True) for name, c in first.items()}
        cells = {cell: i for i, cell in enumerate(dict.fromkeys(e.cell for e in edges.values()))}
        order = sorted(edges, key=lambda name: (cells[edges[name].cell], edges[name].target))
        self.edges = {name: edges[name] for name in order}
        self.all = [Option(name, key) for name in order for key in first[name].candidates]
        self.labels: dict[tuple[str, str], str] = {
            option: first[option.decision].labels[option.candidate] for option in self.all
        }
        self.number = {option: index for index, option in enumerate(self.all)}
        self.parents = _parents(model)
        self._most = {name: choice.most for name, choice in first.items()}
        self._optional = {name for name, choice in first.items() if choice.optional}
        self._cell = {name: choice.edge and choice.edge.cell for name, choice in first.items()}
        self._weightless = {
            option
            for option in self.all
            if not count_params(first[option.decision].candidates[option.candidate])
        }

    def group_names(self) -> list[str]:
        return [*("/".join(option) for option in self.all), *(f"{n}/edge" for n in self.edges)]

    def kept(self, alive: Tensor) -> set[Option]:
        return {option for option, stays in zip(self.all, alive.tolist(), strict=False) if stays}

    def topology(self) -> Topology:
        numbers: dict[tuple[str, int], int] = {}
        arcs = {}
        for index, (name, edge) in enumerate(self.edges.items()):
            ends = (edge.cell, edge.source), (edge.cell, edge.target)
            source, target = (numbers.setdefault(node, len(numbers)) for node in ends)
            arcs[name] = Arc(source, target, index)
        inputs = set(numbers.values()) - {arc.target for arc in arcs.values()}
        outputs = {arc.target for name, arc in arcs.items() if self.edges[name].is_output}
        free = self._optional | self.parents.keys()
        needed = {n for name, arc in arcs.items() if name not in free for n in arc[:2]}
        nested = {
            arcs[name].edge: (self.number[parent], name not in self._optional)
            for name, parent in self.parents.items()
        }
        listed = [arcs[option.decision] for option in self.all]
        return Topology(
            listed, sorted(inputs), sorted(outputs), (inputs | outputs) - needed, nested
        )

    def decisions(self) -> list[Decision] | None:
        """None if some choices form a cell, whose paths tie them together."""
        if any(self._cell.values()):
            return None
        found = []
        for name in self.edges:
            own = [index for index, option in enumerate(self.all) if option.decision == name]
            parent = self.number[self.parents[name]] if name in self.parents else None
            most = min(self._most[name] or len(own), len(own))
            found.append(Decision(own, int(name not in self._optional), most, parent))
        return found

    def per_choice(self) -> Quota:
        limited = {name: most for name, most in self._most.items() if most is not None}
        return self._quota([option.decision for option in self.all], limited)

    def per_node(self, most: int) -> Quota:
        edges = [self.edges[option.decision] for option in self.all]
        nodes = [(edge.cell, edge.target) for edge in edges]
        return self._quota(nodes, dict.fromkeys(nodes, most))

    def even_nodes(self, share: float, weightless: int) -> Quota:
        """For the nodes of cells whose edges have no limit of their own: an equal part of `share`
        of the options with weights, and of so many `weightless` ones.
        """
        free = {name for name in self.edges if self._cell[name] and self._most[name] is None}
        edges = [self.edges[o.decision] if o.decision in free else None for o in self.all]
        nodes = [edge and (edge.cell, edge.target) for edge in edges]
        weighted = sum(o.decision in free and o not in self._weightless for o in self.all)
        distinct = dict.fromkeys(filter(None, nodes))
        most = math.ceil((share * weighted + weightless) / max(len(distinct), 1))
        return replace(self._quota(nodes, dict.fromkeys(distinct, max(most, 1))), soft=True)

    def weightless(self, most: int | None) -> Quota:
        """For each cell, or for all lone choices together: its weightless options with rivals."""
        weighted = {option.decision for option in self.all if option not in self._weightless}
        cells = [self._cell[name] for name in self.edges if name in weighted]
        usual = {c: max(1, round(cells.count(c) / EDGES_PER_WEIGHTLESS)) for c in set(cells)}
        limited = {(cell,): usual[cell] if most is None else most for cell in cells}
        pools = [
            (self._cell[o.decision],) if o in self._weightless and o.decision in weighted else None
            for o in self.all
        ]
        return self._quota(pools, limited)

    def _quota(self, pools: list, most: dict) -> Quota:
        number = {pool: index for index, pool in enumerate(most)}
        index = [number.get(pool, len(most)) for pool in [*pools, *[None] * len(self.edges)]]
        return Quota(torch.tensor(index), torch.tensor(list(most.values()), dtype=torch.long))


def _first_of_each_name(model: nn.Module) -> dict[str, Choice]:
    first: dict[str, Choice] = {}
    for name, choice in named_choices(model):
        if _terms(first.setdefault(name, choice)) != _terms(choice):
            raise UserError(f"The choices named {name!r} differ in their candidates or settings.")
    if not (first := {name: choice for name, choice in first.items() if choice.candidates}):
        raise UserError(f"{type(model).__name__} holds no Choice, so there is nothing to search.")
    return first


def _parents(model: nn.Module) -> dict[str, Option]:
    """For each decision that lies in a candidate, the innermost."""
    named, around = named_choices(model), dict[Choice, Option]()
    for name, choice in named:  # the outer ones come first
        for key, candidate in choice.candidates.items():
            around |= {inner: Option(name, key) for _, inner in named_choices(candidate)}
    parents: dict[str, Option | None] = {}
    for name, choice in named:
        if choice.candidates and parents.setdefault(name, around.get(choice)) != around.get(choice):
            raise UserError(f"The choices named {name!r} lie in different candidates: rename some.")
    return {name: parent for name, parent in parents.items() if parent}


def _terms(choice: Choice) -> tuple[object, ...]:
    return list(choice.candidates), choice.most, choice.optional, choice.edge
