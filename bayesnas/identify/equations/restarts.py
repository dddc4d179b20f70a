"""The search for one output's equation: batches of restarts, and the choice among them."""

import math
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import CycleReport, Observer
from bayesnas.identify.equations.cycle import EquationCycle, broad_variance
from bayesnas.identify.equations.fitting import Fitter, Rows
from bayesnas.identify.equations.monomials import Monomials
from bayesnas.identify.equations.networks import UNUSED, Networks
from bayesnas.identify.equations.settings import Equations
from bayesnas.identify.equations.starts import Starts
from bayesnas.settings import Pruning

SEARCH_ROWS, REFINING_ROWS = 500, 20_000
STEPS_A_UNIT, STEPS_A_CYCLE, LAST_STEPS = 12, 4, 12
# Restarts differ in their lowest temperature, as a multiple of the one that `tolerance` sets.
HEATS = (1.0, 1e2, 1e4)
FINALISTS = 3


@dataclass
class Candidate:
    network: Networks  # a batch of one
    error: float  # the mean squared error on the held-out rows
    score: float  # lower is better
    variances: Tensor  # `[cycles, polynomials, monomials]`, zero once pruned

    @property
    def has_units(self) -> bool:
        return bool((self.network.kinds != UNUSED).any())


@dataclass
class Restarts:
    """`train` is in random order, so its first rows are a fair sample."""

    train: Rows
    held_out: Rows
    monomials: Monomials
    settings: Equations
    hardware: Hardware
    observer: Observer
    generator: torch.Generator

    def __post_init__(self) -> None:
        targets = self.train.targets
        spread = max(float(targets.var()), 1e-12 * float(targets.square().mean()), 1e-100)
        self.least = self.settings.tolerance**2 * spread

    def run(self, families: list[list[str]]) -> list[Candidate]:
        """All candidates, the best first. Each of `families` names the operations of a batch."""
        candidates = self._polynomials()
        for operations in families:
            best = min(candidates, key=_score)
            if best.error <= self.least * 1e-4 and not best.has_units:
                break
            found = sorted(self._with_units(operations), key=_score)
            candidates += found + self._refined([x for x in found[:FINALISTS] if x.has_units])
        return sorted(candidates, key=_score)

    def _polynomials(self) -> list[Candidate]:
        plans = list(product(range(1, self.settings.degree + 1), HEATS))
        networks = Networks(len(plans), 0, len(self.monomials))
        for index, (degree, _) in enumerate(plans):
            networks.free[index, 0] = self.monomials.degrees <= degree
        fitter = self._fitter(networks, self.train.compressed())
        return self._prune(fitter, [heat for _, heat in plans])

    def _with_units(self, operations: list[str]) -> list[Candidate]:
        settings, count = self.settings, self.settings.restarts
        networks = Networks(count, settings.units, len(self.monomials))
        degrees = 1 + self._spread(count, settings.degree)
        networks.free[:, 0] = self.monomials.degrees <= degrees[:, None]
        units = 1 + self._spread(count, settings.units)
        fitter = self._fitter(networks, self.train.part(slice(SEARCH_ROWS)))
        starts = Starts(fitter, self.monomials, self.generator)
        for unit in range(settings.units):
            self._loosen(fitter)
            for index, kind in enumerate(self._spread(count, len(operations)).tolist()):
                if unit < units[index]:
                    starts.add(index, unit, operations[kind])
            self._loosen(fitter)
            fitter.train(fitter.step + STEPS_A_UNIT)
        return self._prune(fitter, [HEATS[heat] for heat in self._spread(count, len(HEATS))])

    def _refined(self, finalists: list[Candidate]) -> list[Candidate]:
        """With the units in place, the polynomial gets another chance, and more rows."""
        if not finalists:
            return []
        plans = list(product(finalists, range(1, self.settings.degree + 1)))
        networks = Networks(len(plans), self.settings.units, len(self.monomials))
        for index, (finalist, degree) in enumerate(plans):
            for name, value in finalist.network.state_dict().items():
                getattr(networks, name)[index] = value[0]
            networks.free[index, 0] |= self.monomials.degrees <= degree
        fitter = self._fitter(networks, self.train.part(slice(REFINING_ROWS)))
        self._loosen(fitter)
        fitter.train(STEPS_A_UNIT)
        return self._prune(fitter, [1.0] * len(plans))

    def _prune(self, fitter: Fitter, heats: list[float]) -> list[Candidate]:
        networks, cycles = fitter.networks, self.settings.cycles
        self._loosen(fitter)
        least = self.least * torch.tensor(heats, dtype=torch.float64)
        cycle = EquationCycle(fitter, least, Pruning(cycles=cycles, warmup=0))
        history = []

        def record(report: CycleReport) -> None:
            variance = (report.variance * report.alive)[: networks.weight.numel()]
            history.append(variance.view_as(networks.weight))

        cycle.run(record, until=fitter.step + cycles * STEPS_A_CYCLE, since=fitter.step)
        self._loosen(fitter)
        fitter.train(fitter.step + LAST_STEPS)
        errors, rows = self.held_out.errors(networks), self.held_out.count
        scores = rows * (errors + self.least).log() + math.log(1 + rows) * networks.sizes()
        variances = torch.stack(history, 1)
        return [
            Candidate(networks.chosen([n]), float(errors[n]), float(scores[n]), variances[n])
            for n in range(len(networks))
        ]

    def _fitter(self, networks: Networks, rows: Rows) -> Fitter:
        fitter = Fitter(networks, rows, Pruning(), self.hardware)
        fitter.observer = self.observer
        return fitter

    def _loosen(self, fitter: Fitter) -> None:
        fitter.penalise(self.least / broad_variance(fitter))
        fitter.solve_linear()

    def _spread(self, count: int, options: int) -> Tensor:
        """Each option about equally often, in random order."""
        return torch.randperm(max(count, options), generator=self.generator)[:count] % options


def _score(candidate: Candidate) -> float:
    return candidate.score
