"""What may follow the choices in a user's model: its widths, and a plain network to compare."""

from dataclasses import replace
from typing import Any

from torch import nn

from bayesnas.bayes.budget import Absolute
from bayesnas.compress.pipeline import Compression
from bayesnas.compress.settings import CompressSettings
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.workload import Customs
from bayesnas.models.choice import narrowed
from bayesnas.search.pipeline import Search
from bayesnas.search.result import Contender, SearchResult, with_baseline
from bayesnas.search.sequel import Sequel
from bayesnas.search.settings import SearchSettings
from bayesnas.settings import Budget
from bayesnas.task import Batches

# What the stage that cuts widths takes from the search's settings.
SHARED = "seed", "curvature", "latency_batch", "safeguards", "momentum", "clip"


class OwnSearch:
    """Each stage starts from the same seed, and so holds out the same samples."""

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        settings: SearchSettings,
        hardware: Hardware,
        customs: Customs,
    ) -> None:
        self._model, self._batches, self._hardware, self._customs = (
            model,
            batches,
            hardware,
            customs,
        )
        self._choosing = choosing = Search(model, batches, settings, hardware, customs)
        if settings.widths:  # so that a budget that no width can meet is refused now
            self._cutting(choosing.budgeted.narrowed(choosing.cheapest), epochs=0)

    def run(self, observer: Observer) -> SearchResult:
        choosing = self._choosing
        found, first = choosing.run(observer), choosing.trainer
        if choosing.settings.widths:
            epochs = choosing.epochs - first.settings.epochs
            cut = self._cutting(found.model, epochs).run(Sequel("widths", first))
            verdict = cut.verdict and replace(cut.verdict, before=found.dense.score)
            sizes: dict[str, Any] = {"params": cut.params, "macs": cut.macs, "widths": cut.widths}
            found = replace(found, model=cut.model, **sizes, score=cut.score, verdict=verdict)
        if choosing.settings.baseline and (plain := self._plain()) is not None:
            settings = replace(
                choosing.settings, epochs=choosing.epochs, budget=Budget(), widths=False, cycles=1
            )
            search = Search(plain, self._batches, settings, self._hardware, self._customs)
            trained = search.run(Sequel("baseline", first))
            return with_baseline(found, Contender.of(trained))
        return found

    def _cutting(self, model: nn.Module, epochs: int) -> Compression:
        choosing = self._choosing
        settings = CompressSettings(
            **{name: getattr(choosing.settings, name) for name in SHARED},
            budget=Budget(**{limit.name: Absolute(limit.target) for limit in choosing.limits}),
            epochs=epochs,
            distil=0,  # the wider model has had only a part of the training
        )
        return Compression(model, self._batches, settings, self._hardware, self._customs)

    def _plain(self) -> nn.Module | None:
        """The largest within the budget in which every choice takes its n-th smallest candidate."""
        choosing = self._choosing
        options, sizes = choosing.options, choosing.budgeted.costs.params.costs.tolist()
        ranked = [sorted(own.options, key=sizes.__getitem__) for own in options.decisions() or ()]
        for rank in reversed(range(max(map(len, ranked), default=0))):
            alive = choosing.prior.alive.new_zeros(len(choosing.prior.alive))
            alive[[own[min(rank, len(own) - 1)] for own in ranked]] = True
            alive = choosing.prior.tidy(alive)
            if all(limit.size(alive) <= limit.target for limit in choosing.limits):
                kept = options.kept(alive) | choosing.set_aside
                return narrowed(self._model, lambda *option, kept=kept: option in kept)
        return None
