"""The search for one output's equation: batches of restarts, and the choice among them."""

import math
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from bayesnas.engine.cycle import Cycle
from bayesnas.engine.observer import Observer
from bayesnas.identify.equations.fitting import EquationFitter
from bayesnas.identify.equations.monomials import Monomials
from bayesnas.identify.equations.networks import UNUSED, MathNets
from bayesnas.identify.equations.operations import OPERATIONS
from bayesnas.identify.equations.prior import prior_for
from bayesnas.identify.equations.pruning import EquationTerms, Tempering, broad_variance
from bayesnas.identify.equations.rows import Rows
from bayesnas.identify.equations.settings import Equations
from bayesnas.identify.equations.unit_draws import UnitDraws

SEARCH_ROWS, REFINING_ROWS = 500, 20_000
STEPS_A_UNIT, STEPS_A_CYCLE, LAST_STEPS = 12, 4, 12
# Restarts differ in their lowest temperature, as a multiple of the one that `tolerance` sets.
HEATS = (1.0, 1e2, 1e4)
FINALISTS, POLYNOMIAL_TRIES = 3, 3
EXACT = 1e-6  # squared errors below this share of the tolerated one count as none
NOISE_MARGIN = 1.5  # a squared error within this factor of a known noise leaves nothing to find
DEGREE_COST = 0.1  # in weights: of two equal fits, the one of lower degree wins


@dataclass
class Candidate:
    network: MathNets  # a batch of one
    error: float  # the mean squared error on the held-out rows
    score: float  # lower is better
    variances: Tensor  # `[cycles, polynomials, monomials]`, zero once pruned

    @property
    def operations(self) -> set[str]:
        kinds = self.network.kinds[0].tolist()
        return {OPERATIONS[kind].name for kind in kinds if kind != UNUSED}


@dataclass
class Restarts:
    """`train` is in random order, so its first rows are a fair sample."""

    train: Rows
    held_out: Rows
    monomials: Monomials
    settings: Equations
    observer: Observer
    generator: torch.Generator
    strictness: float  # the factor on the information criterion's cost of a weight

    def __post_init__(self) -> None:
        self.least = (self.settings.tolerance * self.train.spread) ** 2

    def run(self, families: list[list[str]]) -> list[Candidate]:
        """All candidates, the best first. Each of `families` names the operations of a batch."""
        candidates = self._polynomials()
        for done, operations in product(range(self.settings.rounds), families):
            candidates.sort(key=_score)
            if candidates[0].error <= EXACT * self.least:
                break
            plain = not candidates[0].operations
            if done and plain and candidates[0].error <= NOISE_MARGIN * self.train.noise:
                break
            parents = [x for x in candidates if x.operations and x.operations <= set(operations)]
            found = sorted(self._with_units(operations, parents[:FINALISTS]), key=_score)
            candidates += found + self._refined([x for x in found[:FINALISTS] if x.operations])
        best, *others = sorted(candidates, key=_score)
        return [self._on_all_rows(best), *others]

    def _polynomials(self) -> list[Candidate]:
        plans = list(product(range(1, self.settings.degree + 1), HEATS)) * POLYNOMIAL_TRIES
        networks = MathNets(len(plans), 0, len(self.monomials))
        for index, (degree, _) in enumerate(plans):
            networks.free[index, 0] = self.monomials.degrees <= degree
        fitter = self._fitter(networks, self.train.compressed())
        return self._prune(fitter, [heat for _, heat in plans])

    def _with_units(self, operations: list[str], parents: list[Candidate]) -> list[Candidate]:
        """Half the restarts begin with all but one of the units of some of `parents`."""
        settings, count = self.settings, self.settings.restarts
        networks = MathNets(count, settings.units, len(self.monomials))
        units = 1 + self._spread(count, settings.units)
        if parents:
            heirs = count // 2
            networks.inherit([parents[n].network for n in self._spread(heirs, len(parents))])
            dropped = torch.zeros_like(networks.kinds, dtype=torch.bool)
            dropped[torch.arange(heirs), self._spread(heirs, settings.units)] = True
            networks.drop(dropped)
            units[:heirs] = settings.units
        degrees = self._spread(count, 1 + settings.degree).clamp(min=1)
        networks.free[:, 0] |= self.monomials.degrees <= degrees[:, None]
        fitter = self._fitter(networks, self.train.part(slice(SEARCH_ROWS)))
        draws = UnitDraws(fitter, self.monomials, self.generator)
        for unit in range(settings.units):
            self._loosen(fitter)
            for index, kind in enumerate(self._spread(count, len(operations)).tolist()):
                if unit < units[index] and networks.kinds[index, unit] == UNUSED:
                    draws.add(index, unit, operations[kind])
            self._loosen(fitter)
            fitter.fit(STEPS_A_UNIT)
        return self._prune(fitter, [HEATS[heat] for heat in self._spread(count, len(HEATS))])

    def _refined(self, finalists: list[Candidate]) -> list[Candidate]:
        """With the units in place, the polynomial gets another chance, and more rows."""
        if not finalists:
            return []
        plans = list(product(finalists, range(self.settings.degree + 1)))
        networks = MathNets(len(plans), self.settings.units, len(self.monomials))
        networks.inherit([finalist.network for finalist, _ in plans])
        for index, (_, degree) in enumerate(plans):
            networks.free[index, 0] |= self.monomials.degrees <= degree
        fitter = self._fitter(networks, self.train.part(slice(REFINING_ROWS)))
        self._loosen(fitter)
        fitter.fit(STEPS_A_UNIT)
        return self._prune(fitter, [1.0] * len(plans))

    def _on_all_rows(self, chosen: Candidate) -> Candidate:
        network = chosen.network.copy_of([0])
        if not self.train.errors(network).isfinite():
            return chosen
        fitter = self._fitter(network, self.train)
        self._loosen(fitter)
        fitter.fit(LAST_STEPS)
        error = float(self.held_out.errors(network))
        return replace(chosen, network=network, error=error) if math.isfinite(error) else chosen

    def _prune(self, fitter: EquationFitter, heats: list[float]) -> list[Candidate]:
        networks, cycles = fitter.networks, self.settings.cycles
        # Where terms can stand in for each other, chance and a lower degree break the tie.
        chance = torch.randn(networks.weight.shape, generator=self.generator, dtype=torch.float64)
        variance = broad_variance(fitter) * (chance - self.monomials.degrees).exp()
        least = self.least * torch.tensor(heats, dtype=torch.float64)
        prior = prior_for(networks)
        policy = Tempering(fitter, prior, variance, least)
        parts = EquationTerms(fitter, policy)
        cycle = Cycle(prior, parts, policy, cycles, fit=lambda _: fitter.fit(STEPS_A_CYCLE))
        history = [
            (report.variance * report.alive)[: networks.weight.numel()].view_as(networks.weight)
            for report in cycle.run()
        ]
        self._loosen(fitter)
        fitter.fit(LAST_STEPS)
        errors = self.held_out.errors(networks)
        scores = self._scores(networks, errors)
        variances = torch.stack(history, 1)
        return [
            Candidate(networks.copy_of([n]), float(errors[n]), float(scores[n]), variances[n])
            for n in range(len(networks))
        ]

    def _scores(self, networks: MathNets, errors: Tensor) -> Tensor:
        """The Bayesian information criterion on the held-out rows.

        Below the tolerance a lower error counts for little, and no longer grows with the rows.
        """
        rows = self.held_out.count
        degrees = ((networks.weight != 0) * self.monomials.degrees).sum((1, 2))
        costs = networks.sizes() + DEGREE_COST * degrees + (errors + EXACT * self.least).log() / 4
        costs *= self.strictness
        scores = rows * errors.clamp(min=self.least).log() + math.log(1 + rows) * costs
        return scores.masked_fill(
            networks.imitating(self.train.part(slice(SEARCH_ROWS)).features), torch.inf
        )

    def _fitter(self, networks: MathNets, rows: Rows) -> EquationFitter:
        return EquationFitter(networks, rows, self.observer)

    def _loosen(self, fitter: EquationFitter) -> None:
        fitter.penalise(self.least / broad_variance(fitter))
        fitter.solve_linear()

    def _spread(self, count: int, options: int) -> Tensor:
        """Each option about equally often, in random order."""
        return torch.randperm(max(count, options), generator=self.generator)[:count] % options


def _score(candidate: Candidate) -> float:
    return candidate.score
