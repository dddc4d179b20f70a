"""From a model with choices, and batches, to the candidates that are worth keeping."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from bayesnas.bayes.budget import Limit
from bayesnas.bayes.priors import HardPrior
from bayesnas.bayes.quota import Quota
from bayesnas.engine.cycle import Cycle, Sample
from bayesnas.engine.fit import check_fit
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import CycleReport, Observer
from bayesnas.engine.trainer import Batches, Trainer
from bayesnas.errors import UserError
from bayesnas.models.architecture import Architecture
from bayesnas.models.cells import FoundNetwork
from bayesnas.models.links import Layout
from bayesnas.models.spaces import SPACES
from bayesnas.models.supernet import Supernet
from bayesnas.runs.drawing import draw_cells
from bayesnas.search.settings import OWN_FINETUNE, SearchSettings
from bayesnas.search.target import Target, network_to_train, target_of


@dataclass
class SearchResult:
    """`params` and `macs` are those of the architecture's network, or else of `model`."""

    model: nn.Module  # as the search left it: trained, pruned and in eval mode
    chosen: dict[str, list[str]]  # the candidates that each decision kept
    architecture: Architecture | None  # in a built-in space
    params: int
    macs: int


def search(model: nn.Module, batches: Batches, **settings: Any) -> SearchResult:
    """Search a copy of `model`: yours with `Choice`s in it, or a built-in `space`.

    The keywords are the fields of `SearchSettings`.

    result = search(space("darts", (3, 32, 32), 10), loader, budget=Budget(params=3e6), epochs=3)
    """
    checked = SearchSettings(**settings)
    with torch.random.fork_rng():
        return Search(copy.deepcopy(model), batches, checked, Hardware(checked)).run(Observer())


class SearchCycle(Cycle):
    subject: Supernet

    def remove(self, batches: Sample) -> None:
        variances = self.subject.variances_to_keep()
        super().remove(batches)
        if self.controller is not None:
            self.subject.balance(variances)


class Search:
    """Making one refuses a budget that cannot be met."""

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        settings: SearchSettings,
        hardware: Hardware,
        data: Layout | None = None,
    ) -> None:
        """`data` are those of the network to train, if they are not the supernet's."""
        hardware.seed(settings.seed)
        self.settings, self.supernet = settings, Supernet(model)
        self.options, budget = self.supernet.options, settings.budget.given()
        self.prior = HardPrior(self.supernet.groups(), self.options.topology())
        if settings.lambda_ is None:
            self.supernet.balance()
        self.trainer = Trainer(
            self.supernet,
            batches,
            settings,
            hardware,
            gate_lr=settings.gate_lr,
            replays=settings.cuda_graphs,
        )

        self.dense: Architecture | None = None
        if isinstance(model, FoundNetwork):
            self.dense = network_to_train(model.architecture, data, settings)
            device = hardware.device if "latency" in budget else "meta"
            self.target = target_of(self.dense, self.options, device)
            usual = SPACES[self.dense.space].usual_params(self._sizes()["params"])
            budget = budget or ({"params": usual} if usual else {})
        else:
            self.target = self._own_target(model)

        members = self.prior.sum(torch.ones(self.supernet.gate.weight.shape))
        limits = self.target.limits(budget, self.prior, members, settings, hardware)
        self.cycle = SearchCycle(
            self.trainer, self.supernet, self.prior, limits, settings, self._quotas(limits)
        )

    def run(self, observer: Observer, validation: Batches | None = None) -> SearchResult:
        trainer, prior, finetune = self.trainer, self.prior, self.settings.finetune
        trainer.observer = observer
        if finetune is None:
            finetune = 0 if self.dense else OWN_FINETUNE
        self.cycle.run(partial(self._report, validation), round((1 - finetune) * trainer.total))
        if self.settings.lambda_ is not None:  # the published algorithm has no quotas
            prior.alive = prior.tidy(self.options.per_choice().best(prior.variance(), prior.alive))
            self.cycle.remove([])
        trainer.train()
        if not finetune:
            trainer.refresh_norms(self.cycle.sample(0))
        trainer.hardware.share(self.supernet.buffers())

        chosen: dict[str, list[str]] = {name: [] for name in self.options.edges}
        for decision, candidate in self._variances():
            chosen[decision].append(candidate)
        sizes = self._sizes() if self.dense else self.target.counted(prior.alive)
        return SearchResult(self.supernet.ungated().eval(), chosen, self.architecture(), **sizes)

    def architecture(self) -> Architecture | None:
        return self.dense and self.dense.keeping(self._variances())

    def _own_target(self, model: nn.Module) -> Target:
        if self.settings.network.given():
            raise UserError("network is for the built-in spaces: a budget bounds your own model.")
        inputs, targets = self.trainer.hardware.load(next(iter(self.trainer.batches)))
        check_fit(model, inputs, targets, self.settings.loss)
        return Target(copy.deepcopy(model), inputs, self.options)

    def _quotas(self, limits: list[Limit]) -> list[Quota]:
        # No budget puts a price on operations without weights, and a short search overrates them.
        quotas = [self.options.weightless(self.settings.weightless), self.options.per_choice()]
        if self.settings.fan_in is not None:
            quotas.append(self.options.per_node(self.settings.fan_in))
        elif limits:
            # Or the nodes that learn first take the whole budget, and the rest only copy them.
            share = min(limit.share(self.prior.alive) for limit in limits)
            quotas.append(self.options.even_nodes(share, int(quotas[0].most.sum())))
        return [quota for quota in quotas if len(quota.most)]

    def _sizes(self) -> dict[str, int]:
        return self.target.sizes(self.prior.alive)

    def _variances(self) -> dict[tuple[str, str], float]:
        """Of the options that are alive."""
        rows = zip(self.options.all, self.prior.alive, self.prior.variance().tolist(), strict=False)
        return {option: variance for option, alive, variance in rows if alive}

    def _report(self, validation: Batches | None, report: CycleReport) -> None:
        observer = self.trainer.observer
        sizes = {**self._sizes(), "operations": len(self._variances())}
        observer.scalars(report.step, report.scalars(self.options.group_names()))
        observer.scalars(report.step, {f"size/{name}": size for name, size in sizes.items()})
        if architecture := self.architecture():
            observer.figure(report.step, "cell", partial(draw_cells, architecture))
        scores = self.trainer.validate(validation)
        line = f"{sizes['operations']} operations, {sizes['params']:,} parameters"
        observer.log(f"cycle {report.cycle}: {line}{scores}")
