"""From a model and batches to a smaller model of the same class."""

import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from bayesnas.compress.drawing import draw_widths
from bayesnas.compress.drop import DropSearch
from bayesnas.compress.format1 import OtherUnits, is_format_1, migrated, with_teacher
from bayesnas.compress.lengths import with_lengths
from bayesnas.compress.parts import UnitParts
from bayesnas.compress.reduction import Reduction
from bayesnas.compress.result import CompressResult, Sized, handed_back, judged, sizes_of, zeros_of
from bayesnas.compress.settings import CompressSettings
from bayesnas.compress.snapshots import Snapshots
from bayesnas.compress.stages import Stages
from bayesnas.compress.teacher import check_teacher
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer, State, within
from bayesnas.engine.progress import showing_progress
from bayesnas.engine.workload import Customs, Judged, Workload, sort_keywords
from bayesnas.errors import UserError
from bayesnas.modules import copy_model
from bayesnas.settings import Budget
from bayesnas.surgery.plan import Plan
from bayesnas.surgery.prunable import Prunable
from bayesnas.task import Batches


def compress(
    model: nn.Module, batches: Batches, *, progress: bool | None = None, **keywords: Any
) -> CompressResult:
    """Compress a copy of a trained `model`.

    The keywords are the fields of `CompressSettings`, and `loss`, `optimizer`, `schedule`,
    `validation` and `score`.

        result = compress(model, train_loader, budget=Budget(macs=0.5), epochs=10)
    """
    settings, customs = sort_keywords(CompressSettings, keywords)
    with Hardware(settings, model).isolated() as hardware:
        compression = Compression(model, batches, settings, hardware, customs)
        with showing_progress("compress", progress) as observer:
            result = compression.run(observer)
            observer.log(str(result.verdict))
            return result


class Compression:
    """Making one refuses a model, batches or a budget that cannot be used."""

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        settings: CompressSettings,
        hardware: Hardware,
        customs: Customs | None = None,
    ) -> None:
        hardware.seed(settings.seed)
        self.work = work = Workload(model, batches, hardware, customs or Customs())
        self.network = network = Prunable(
            work.model, work.example, work.task, uniform=settings.uniform
        )
        network.leave_whole(settings.kept_among(list(network.widths())), "named by keep")
        self.dense = copy.copy(network)
        self.teacher = self.dense.model = network.plan.apply(work.model).eval()
        self._given, self.settings = settings, with_lengths(settings, network, work)
        self._hardware, self._search = hardware, None
        if settings.budget.drop is not None:
            if not work.held_out or (work.validation is None and work.customs.score is None):
                remedy = "set dataset.validation above 0" if work.held_out else "give validation"
                raise UserError(f"budget.drop needs held-out data: {remedy}.")
            self._search = DropSearch(self._fresh, self._within_drop)
        self._snapshots = Snapshots(network, settings.sizes)
        self._start(network, Budget(macs=1) if self._search else settings.budget)
        if self.reduction.start:
            self.reduction.begin_dense()
        else:
            _ = self._before  # so that a `score` that fails does so now
            self._begin_pruning()

    def run(self, observer: Observer) -> CompressResult:
        self.trainer.observer = observer
        if (state := observer.restore()) is not None:
            self._load_format_1(state) if is_format_1(state) else self._load(state)
        if self.reduction.in_dense_stage:
            self._stages.train_dense()
            self._begin_pruning()
        if self._search is not None:
            return self._smallest_within_drop(self._search)
        self._stages.prune_and_fine_tune()
        return self._checked_result()

    def _smallest_within_drop(self, search: DropSearch) -> CompressResult:
        if search.trying is None:
            self._search_without_training(search)
        else:  # a stopped run goes on with its trial
            self._stages.prune_and_fine_tune()
            search.trained(self.network)
        while self.settings.epochs and (share := search.next_training()):
            self.trainer.observer.log(f"Training at {share:.1%} of the MACs")
            self._restart(share)
            self._begin_pruning()
            self._stages.prune_and_fine_tune()
            search.trained(self.network)
        network = search.best or self._fresh()
        note = "" if search.best else "No smaller network is within budget.drop."
        after = judged(self.work, network, self.teacher)
        return self._result(network, after, self._snapshots, note)

    def _start(self, network: Prunable, budget: Budget) -> None:
        settings = with_lengths(replace(self._given, budget=budget), network, self.work)
        self.reduction = Reduction(network, self.work, settings, self._hardware, self._snapshots)
        self.network, self.trainer = network, self.reduction.trainer
        self._stages = Stages(self.reduction, self.teacher)
        if self.reduction.start:
            self.trainer.saved["teacher"] = self.teacher
        if self._search:
            self.trainer.saved["drop"] = self._search

    def _restart(self, share: float) -> None:
        """From the end of the dense stage, towards another size."""
        observer = self.trainer.observer
        self._start(self._fresh(), Budget(macs=min(share * (1 + 1e-9), 1)))
        self.trainer.observer, self.trainer.step = observer, self.reduction.start

    def _fresh(self) -> Prunable:
        network = copy.copy(self.dense)
        network.model = copy_model(self.teacher)
        network.narrow_attentions()
        return network

    def _without_training(self, budget: Budget) -> Reduction:
        network, dense = self._fresh(), replace(self._given.dense, epochs=0)
        given = replace(self._given, epochs=0, dense=dense, budget=budget)
        reduction = Reduction(
            network, self.work, with_lengths(given, network, self.work), self._hardware
        )
        reduction.begin_pruning(self.teacher, None)
        return reduction

    def _search_without_training(self, search: DropSearch) -> None:
        parts = self._without_training(Budget(macs=1)).parts
        assert isinstance(parts, UnitParts)
        self._snapshots.take_from(curve := parts.measure(1), 0)
        search.along(curve)

    def _within_drop(self, network: Prunable) -> bool:
        before, after = self._before, judged(self.work, network, self.teacher)
        assert before and after and self.settings.budget.drop is not None
        # Accuracies are summed in float32, and a drop may be a whole number of samples.
        passes = after.score >= before.score - self.settings.budget.drop - 1e-6 * abs(before.score)
        self.trainer.observer.log(
            f"{network.share(network.keep):.1%} of the MACs: a score of {after.score:.4f} is "
            f"{'within' if passes else 'past'} the drop from {before.score:.4f}"
        )
        return passes

    @cached_property
    def _before(self) -> Judged | None:
        return judged(self.work, self.dense, self.teacher)

    def _begin_pruning(self) -> None:
        settings, calibration = self.settings, self.reduction.calibration
        scored = partial(self.work.on_training_data, self.teacher)
        scores = scored(calibration.few(0)) if settings.epochs else None
        self.reduction.begin_pruning(self.teacher, scores)
        if settings.safeguards and settings.distil and scores:
            check_teacher(scores, lambda count: scored(replace(calibration, samples=count).draw(0)))

    def _load(self, state: State) -> None:
        if (shares := state.get("drop.shares")) is not None:
            self._restart(float(shares[0]))
        self.trainer.load(state)
        self.reduction.follow()
        self.reduction.begin_dense() if self.reduction.in_dense_stage else self._begin_pruning()
        self.trainer.load_stage(state)

    def _load_format_1(self, state: State) -> None:
        reduction, of_units = self.reduction, self.settings.lambda_ is None
        try:
            self._load(migrated(state, self.network, reduction.calibration.few(0), of_units))
        except OtherUnits:
            self.trainer.observer.log("This model's units have changed, so pruning starts again.")
            if reduction.start and state["step"] > reduction.start:
                self.network.model.load_state_dict(
                    within(with_teacher(state, self.network), "teacher")
                )
                self.trainer.step = reduction.start
        # What the class does not tolerate has come back, so the last cycle may have to run again.
        if not reduction.cycle.policy.met():
            reduction.cycle.done = min(reduction.cycle.done, reduction.cycle.rounds - 1)

    def _checked_result(self) -> CompressResult:
        """What `epochs=0` gives is kept if training has done worse."""
        settings, before = self.settings, self._before
        after = judged(self.work, self.network, self.teacher)
        checks = settings.safeguards and settings.epochs and settings.lambda_ is None
        worse = checks and before and after and self._stages.may_have_harmed(before, after)
        if worse and after and (better := self._cut_alone(after)):
            reduction, alone = better
            note = "Training did worse than the cut alone, which is kept."
            return self._result(reduction.network, alone, reduction.snapshots, note)
        return self._result(self.network, after, self._snapshots, "")

    def _cut_alone(self, trained: Judged) -> tuple[Reduction, Judged] | None:
        """None unless it is better."""
        self.trainer.observer.log("Comparing with the cut alone")
        reduction = self._without_training(self.settings.budget)
        list(reduction.cycle.run())
        reduction.finish_without_training()
        alone = judged(self.work, reduction.network, self.teacher)
        return (reduction, alone) if alone and alone.rank > trained.rank else None

    def _result(
        self, network: Prunable, after: Judged | None, snapshots: Snapshots, note: str
    ) -> CompressResult:
        self.network, work, before = network, self.work, self._before
        widths = self.dense.widths(), network.widths()
        self.trainer.observer.figure(self.trainer.step, "widths", partial(draw_widths, *widths))
        dense = Sized(
            handed_back(work, self.dense), **sizes_of(self.dense), score=before and before.score
        )
        return CompressResult(
            model := handed_back(work, network),
            **sizes_of(network),
            score=after and after.score,
            dense=dense,
            verdict=work.verdict(before, after, note),
            plan=Plan.of(model),
            zeros=zeros_of(network),
            left_whole=network.left_whole,
            sizes={x: handed_back(work, taken) for x, taken in snapshots.taken.items()},
        )
