"""What a search gives back."""

from dataclasses import dataclass, field, fields, replace
from math import isnan

from torch import nn

from bayesnas.engine.verdict import Verdict
from bayesnas.models.architecture import Architecture
from bayesnas.models.blocks.design import BlockArchitecture


@dataclass
class AllCandidates:
    """The model before its first cut, trained up to there."""

    params: int
    macs: int
    score: float | None


@dataclass
class Contender:
    """In a space of cells, `params` and `macs` are those of the architecture's network."""

    model: nn.Module  # trained, pruned and in eval mode
    chosen: dict[str, list[str]]  # the candidates that each decision kept
    architecture: Architecture | BlockArchitecture | None  # in a built-in space
    params: int
    macs: int
    score: float | None  # of `model`; higher is better. None in a command without validation data

    @staticmethod
    def of(found: "Contender") -> "Contender":
        return Contender(**{item.name: getattr(found, item.name) for item in fields(Contender)})


@dataclass
class SearchResult(Contender):
    """With a `baseline`, it is the better of that and of what was `searched`."""

    dense: AllCandidates
    verdict: Verdict | None  # both scores, with their samples and chance level
    # For each decision, the candidates that went, the last first. Each has its variance in that
    # cycle, as a share of the decision's largest.
    runners_up: dict[str, dict[str, float]] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)  # of each layer, if they were cut
    searched: Contender | None = None
    baseline: Contender | None = None


def with_baseline(found: SearchResult, baseline: Contender) -> SearchResult:
    found = replace(found, searched=Contender.of(found), baseline=baseline)
    ours, theirs, verdict = found.score, baseline.score, found.verdict
    if ours is None or theirs is None or verdict is None:
        return found
    if not (theirs > ours or isnan(ours)):
        note = f"A plain network of the same size has {verdict.shown(theirs)}."
        return replace(found, verdict=replace(verdict, note=note))
    note = f"That is the plain network's: the searched one has only {verdict.shown(ours)}."
    verdict = replace(verdict, after=theirs, note=note)
    return replace(found, **vars(baseline), verdict=verdict, widths={})
