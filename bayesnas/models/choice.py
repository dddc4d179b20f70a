"""Where a search has something to decide."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bayesnas.errors import UserError
from bayesnas.kernels.gated_sum import gated_sum
from bayesnas.models.operations import Operation, State, apply


class Edge(NamedTuple):
    """A choice's place in a graph of choices, whose nodes are numbered in order of computation."""

    cell: str
    source: int
    target: int
    is_output: bool  # whether anything but this cell's choices reads the target


class Choice(nn.Module):
    """The sum of `candidates`, of which a search keeps the best.

    They take the same inputs, and return tensors of one shape with the batch first.

    name: choices of one name share their decision; else each decides for itself.
    most: how many candidates may stay, or None for as many as the budget allows.
    optional: whether all may go. It then returns a scalar zero, so add it to something.
    """

    decided = False  # a search passes it over, so all its candidates stay
    gates: Tensor | None  # `[1 or batch, candidate]`, for the length of a forward pass
    scale: Tensor | None  # what a finished search made of the gates

    def __init__(
        self,
        candidates: Mapping[str, nn.Module],
        *,
        name: str | None = None,
        most: int | None = 1,
        optional: bool = False,
        edge: Edge | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(candidates, Mapping | nn.ModuleDict) or not candidates:
            raise UserError("A Choice takes a dict of one or more modules, by name.")
        if most is not None and most < 1:
            raise UserError(f"most={most} is out of range: give at least 1, or optional=True.")
        self.labels = {_as_attribute(label): label for label in candidates}
        if len(self.labels) < len(candidates):
            raise UserError(f"The candidates {list(candidates)} differ only in dots: rename one.")
        self.candidates = nn.ModuleDict({k: candidates[label] for k, label in self.labels.items()})
        self.name, self.most, self.optional, self.edge = name, most, optional, edge
        self.gates = None
        self.register_buffer("scale", None)

    def forward(self, x: Tensor, *others: Any) -> Tensor:
        if not self.candidates:
            return x.new_zeros(())
        if all(isinstance(module, Operation) for module in self.candidates.values()):
            return mix([(self, State(x))])
        # A candidate may work in place.
        shared = len(self.candidates) > 1
        terms = [
            run_alone(module, x.clone() if shared else x, *others)
            for module in self.candidates.values()
        ]
        shapes = [list(t.shape) if isinstance(t, Tensor) else type(t).__name__ for t in terms]
        if any(isinstance(shape, str) or shape != shapes[0] for shape in shapes):
            outputs = dict(zip(self.candidates, shapes, strict=True))
            raise UserError(f"A Choice's candidates must give tensors of one shape, not {outputs}.")
        if (gates := self.factors) is not None:
            columns = gates.view(*gates.shape, *[1] * (terms[0].dim() - 1)).unbind(1)
            terms = [term * gate.to(term.dtype) for term, gate in zip(terms, columns, strict=True)]
        return sum(terms[1:], terms[0])

    @property
    def factors(self) -> Tensor | None:
        return self.scale if self.gates is None else self.gates


def _as_attribute(label: object) -> str:
    """A module's name can have no dots, and must not hide a method such as `keys`."""
    key = str(label).replace(".", "_")
    return f"{key}_" if hasattr(nn.ModuleDict, key) or key == "training" else key


def run_alone(candidate: nn.Module, x: Tensor, *others: Any) -> Tensor:
    return apply(candidate, x) if isinstance(candidate, Operation) else candidate(x, *others)


def mix(entering: Sequence[tuple[Choice, State]]) -> Tensor:
    """The sum of several choices among `Operation`s, as one fused node."""
    branches = [op(state) for choice, state in entering for op in choice.candidates.values()]
    gates = [factors for choice, _ in entering if (factors := choice.factors) is not None]
    return gated_sum(branches, torch.cat(gates, dim=1) if gates else None)


def named_choices(model: nn.Module, *, decided: bool = False) -> list[tuple[str, Choice]]:
    """Those that are open, or else the `decided` ones, each with the name of its decision."""
    choices = ((path, m) for path, m in model.named_modules() if isinstance(m, Choice))
    return [(m.name or path or "choice", m) for path, m in choices if m.decided == decided]


@contextmanager
def gating(choices: Sequence[Choice], gates: Tensor) -> Iterator[None]:
    """`gates` is `[1 or batch, candidate]`, over all of `choices`."""
    parts = gates.split([len(choice.candidates) for choice in choices], dim=1)
    try:
        for choice, part in zip(choices, parts, strict=True):
            choice.gates = part
        yield
    finally:
        for choice in choices:
            choice.gates = None


def narrowed(model: nn.Module, keeps: Callable[[str, str], bool]) -> nn.Module:
    """A copy with only the candidates for which `keeps(decision, candidate)`.

    It shares them with `model`, unless they hold a choice that loses some.
    """
    memo: dict[int, Any] = {}
    losing: set[nn.Module] = set()
    for name, choice in reversed(named_choices(model)):  # the inner ones first
        kept = {key: module for key, module in choice.candidates.items() if keeps(name, key)}
        for key, module in kept.items():
            if not losing.isdisjoint(module.modules()):
                kept[key] = copy.deepcopy(module, memo)
        memo[id(choice.candidates)] = nn.ModuleDict(kept)
        if len(kept) < len(choice.candidates):
            losing.add(choice)
    return copy.deepcopy(model, memo)
