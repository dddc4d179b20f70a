"""From a supernet and batches to an architecture."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bayesnas.bayes.budget import Limit, resolve
from bayesnas.bayes.priors import HardPrior
from bayesnas.engine.cycle import Cycle
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import CycleReport, Observer
from bayesnas.engine.trainer import Batches, Trainer
from bayesnas.models.architecture import Architecture, Layout
from bayesnas.models.cell_cost import LinearCost, link_costs
from bayesnas.models.supernet import KINDS, DartsSupernet
from bayesnas.runs.drawing import draw_cells
from bayesnas.search.settings import DEFAULT_PARAMS, SearchSettings


@dataclass
class SearchResult:
    """`params` and `macs` are those of the network that the architecture describes."""

    architecture: Architecture
    params: int
    macs: int
    supernet: DartsSupernet  # as the search left it: trained and pruned


def search(supernet: DartsSupernet, batches: Batches, **settings: Any) -> SearchResult:
    """Search a copy of `supernet`. The keywords are the fields of `SearchSettings`.

    result = search(DartsSupernet((3, 32, 32), 10), loader, budget=Budget(params=3e6), epochs=3)
    """
    checked = SearchSettings(**settings)
    with torch.random.fork_rng():
        return Search(copy.deepcopy(supernet), batches, checked, Hardware(checked)).run(Observer())


class Search:
    """Making one refuses a budget that cannot be met."""

    def __init__(
        self,
        supernet: DartsSupernet,
        batches: Batches,
        settings: SearchSettings,
        hardware: Hardware,
        layout: Layout | None = None,
    ) -> None:
        """`layout` gives the data of the network to train, if they are not the supernet's."""
        self.supernet = supernet
        own = Layout(supernet.layout.input_shape, supernet.layout.classes)
        self.layout = replace(layout or own, **settings.network.given())
        self.costs = link_costs(supernet.links, self.layout)
        self.prior = HardPrior(supernet.groups(), supernet.topology())
        if settings.lambda_ is None:
            supernet.balance()
        self.trainer = Trainer(supernet, batches, settings, hardware, gate_lr=settings.gate_lr)
        self.cycle = Cycle(self.trainer, supernet, self.prior, self._limits(settings), settings)

    def run(self, observer: Observer, validation: Batches | None = None) -> SearchResult:
        self.trainer.observer = observer
        self.cycle.run(partial(self._report, validation))
        sizes = self._sizes()
        return SearchResult(self._architecture(), sizes["params"], sizes["macs"], self.supernet)

    def _limits(self, settings: SearchSettings) -> list[Limit]:
        limits = []
        for name, budget in (settings.budget.given() or {"params": DEFAULT_PARAMS}).items():
            target = resolve(budget, self.costs[name](self.prior.alive))
            limits.append(self._limit(name, self.costs[name], target))
        # No budget puts a price on operations without weights, and a short search overrates them.
        weightless = (self.costs["params"].costs == 0).view(len(KINDS), -1)
        for row in torch.block_diag(*weightless.long()):
            limit = self._limit("weightless", LinearCost(0, row), settings.weightless)
            limits.append(replace(limit, strict=False))
        return limits

    def _limit(self, name: str, size: LinearCost, target: float) -> Limit:
        def costs(alive: Tensor) -> Tensor:
            return functional.pad(size.costs, (0, len(alive) - len(size.costs)))

        return Limit(name, size, costs, target)

    def _sizes(self) -> dict[str, int]:
        sizes = {name: size(self.prior.alive) for name, size in self.costs.items()}
        return {**sizes, "operations": int(self.prior.alive[: self.prior.operations].sum())}

    def _architecture(self) -> Architecture:
        return self.supernet.derive(self.prior.alive, self.prior.variance(), self.layout)

    def _report(self, validation: Batches | None, report: CycleReport) -> None:
        observer, sizes = self.trainer.observer, self._sizes()
        observer.scalars(report.step, report.scalars(self.supernet.group_names()))
        observer.scalars(report.step, {f"size/{name}": size for name, size in sizes.items()})
        observer.figure(report.step, "cell", lambda: draw_cells(self._architecture()))
        scores = self.trainer.validate(validation)
        line = f"{sizes['operations']} operations, {sizes['params']:,} parameters"
        observer.log(f"cycle {report.cycle}: {line}{scores}")
