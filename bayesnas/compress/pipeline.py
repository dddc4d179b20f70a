"""From a model and batches to a smaller model of the same class."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from bayesnas.compress.drawing import draw_widths
from bayesnas.compress.format1 import OtherUnits, is_format_1, migrated, with_teacher
from bayesnas.compress.reduction import Reduction
from bayesnas.compress.result import CompressResult, Sized, handed_back, judged, sizes_of, zeros_of
from bayesnas.compress.settings import LEAST_STEPS, USUAL_EPOCHS, CompressSettings
from bayesnas.engine.descent import trainable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.length import usual_epochs
from bayesnas.engine.observer import CycleReport, Observer, State, within
from bayesnas.engine.progress import showing_progress
from bayesnas.engine.scoring import Scores, reported
from bayesnas.engine.workload import Customs, Judged, Workload, isolated, sort_keywords
from bayesnas.errors import UserError
from bayesnas.modules import copy_model
from bayesnas.surgery.plan import Plan
from bayesnas.surgery.prunable import Prunable
from bayesnas.task import Batches

SAMPLES_TO_REFUSE = 2048


def compress(
    model: nn.Module, batches: Batches, *, progress: bool | None = None, **keywords: Any
) -> CompressResult:
    """Compress a copy of a trained `model`.

    The keywords are the fields of `CompressSettings`, and `loss`, `optimizer`, `schedule`,
    `validation` and `score`.

        result = compress(model, train_loader, budget=Budget(macs=0.5), epochs=10)
    """
    settings, customs = sort_keywords(CompressSettings, keywords)
    with isolated():
        compression = Compression(model, batches, settings, Hardware(settings), customs)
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
        self.settings = _with_lengths(settings, network, work)
        self.reduction = Reduction(network, work, self.settings, hardware)
        self.trainer = self.reduction.trainer
        if self.reduction.start:
            self.trainer.saved["teacher"] = self.teacher
            self.reduction.begin_dense()
        else:
            _ = self._before  # so that a `score` that fails does so now
            self._begin_pruning()

    def run(self, observer: Observer) -> CompressResult:
        trainer, settings, reduction = self.trainer, self.settings, self.reduction
        trainer.observer = observer
        if (state := observer.restore()) is not None:
            self._load_format_1(state) if is_format_1(state) else self._load(state)

        if reduction.in_dense_stage:
            reduction.use_gates(settings.dense.noise)
            self._train_until(reduction.start, "dense")
            trainer.hardware.share(self.network.model.buffers())
            self.teacher.load_state_dict(self.network.model.state_dict())
            self._begin_pruning()

        reduction.use_gates(settings.noise, moving=settings.lambda_ is None)
        for report in reduction.cycle.run():
            self._report(report)
            trainer.save()

        if trainer.step == trainer.total:
            reduction.finish_without_training()
        reduction.use_gates(settings.noise)
        self._train_until(trainer.total, "fine-tuning", reduction.parts.holding())
        trainer.save()
        trainer.hardware.share(self.network.model.buffers())
        return self._result(observer)

    @cached_property
    def _before(self) -> Judged | None:
        return judged(self.work, self.dense, self.teacher)

    def _begin_pruning(self) -> None:
        settings, calibration = self.settings, self.reduction.calibration
        scored = partial(self.work.on_training_data, self.teacher)
        self._on_training_data = scores = scored(calibration.draw(0))
        self.reduction.begin_pruning(self.teacher, scores)
        if settings.safeguards and settings.epochs and settings.distil and _at_chance(scores):
            # A weak model needs more samples to show that it is better.
            _check_teacher(scored(replace(calibration, samples=SAMPLES_TO_REFUSE).draw(0)))

    def _load(self, state: State) -> None:
        self.trainer.load(state)
        self.reduction.follow()
        self.reduction.begin_dense() if self.reduction.in_dense_stage else self._begin_pruning()
        self.trainer.load_stage(state)

    def _load_format_1(self, state: State) -> None:
        reduction, of_units = self.reduction, self.settings.lambda_ is None
        try:
            self._load(migrated(state, self.network, reduction.calibration.draw(0), of_units))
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

    def _train_until(self, end: int, stage: str, after: Callable[[], None] | None = None) -> None:
        trainer, length = self.trainer, len(self.trainer.batches)
        while trainer.step < end:
            epoch = trainer.step // length + 1
            trainer.train(epoch * length, after)
            scores = self._validated(trainer.step)
            trainer.observer.log(f"epoch {epoch}/{trainer.total // length}: {stage}{scores}")

    def _validated(self, step: int) -> str:
        observer = self.trainer.observer
        scores = observer.wants_scores and self.work.evaluate(self.network.model, self.teacher)
        return reported(observer, step, scores or None)

    def _report(self, report: CycleReport) -> None:
        observer, step, reduction = self.trainer.observer, self.trainer.step, self.reduction
        now, layers = sizes_of(self.network), reduction.parts.layers
        if not self.settings.epochs:  # the cycles are then the progress
            step = reduction.start + report.cycle
            observer.progress(step, reduction.start + reduction.cycle.rounds)
        sizes = {"params": now["params"], "macs": now["macs"], "zeros": zeros_of(self.network)}
        observer.scalars(step, report.pooled(list(layers.values())).scalars(list(layers)))
        observer.scalars(step, {f"size/{name}": size for name, size in sizes.items()})
        observer.scalars(step, {f"width/{name}": n for name, n in now["widths"].items()})
        line = f"{now['params']:,} parameters, {now['macs']:,} MACs"
        line += f", {sizes['zeros']:,} zeros" if self.settings.lambda_ else ""
        observer.log(f"cycle {report.cycle}: {line}{self._validated(step)}")

    def _cut_alone(self, trained: Judged) -> tuple[Reduction, Judged] | None:
        """What `epochs=0` gives, if that is better. It is given up as soon as it falls behind."""
        network = copy.copy(self.dense)
        network.model = copy_model(self.teacher)
        network.narrow_attentions()
        dense = replace(self.settings.dense, epochs=0)
        settings = replace(self.settings, epochs=0, dense=dense)
        reduction = Reduction(network, self.work, settings, self.trainer.hardware)
        reduction.begin_pruning(self.teacher, self._on_training_data)
        for _ in reduction.cycle.run():
            reduction.finish_without_training()
            found = judged(self.work, network, self.teacher)
            assert found is not None
            if found.rank <= trained.rank:
                return None
        return reduction, found  # type: ignore[return-value]

    def _result(self, observer: Observer) -> CompressResult:
        settings, work, reduction, note = self.settings, self.work, self.reduction, ""
        before, after = self._before, judged(work, self.network, self.teacher)
        checks = settings.safeguards and settings.epochs and settings.lambda_ is None
        if checks and before and after and after.rank < before.rank:
            observer.log("Comparing with the cut alone")
            if better := self._cut_alone(after):
                (reduction, after), note = (
                    better,
                    "Training did worse than the cut alone, which is kept.",
                )
        self.network = network = reduction.network
        widths = self.dense.widths(), network.widths()
        observer.figure(self.trainer.step, "widths", partial(draw_widths, *widths))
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
            sizes={x: handed_back(work, taken) for x, taken in reduction.snapshots.taken.items()},
        )


def _with_lengths(
    settings: CompressSettings, network: Prunable, work: Workload
) -> CompressSettings:
    macs, batches = float(network.macs(network.keep)) * work.example.samples, len(work.batches)
    usual = usual_epochs(USUAL_EPOCHS, LEAST_STEPS, batches, macs)
    epochs = usual if settings.epochs is None else settings.epochs
    dense = (epochs or usual) if settings.dense.epochs is None else settings.dense.epochs
    if not trainable(network.model):
        epochs = dense = 0
    cycles, steps = settings.cycles, round((1 - settings.finetune) * epochs * batches)
    # Under a budget, small cuts are better than one large one even with no step between them.
    if epochs and not (settings.safeguards and settings.lambda_ is None):
        cycles = min(cycles, steps or 1)
    return replace(
        settings, epochs=epochs, cycles=cycles, dense=replace(settings.dense, epochs=dense)
    )


def _at_chance(scores: Scores) -> bool:
    return scores.chance is not None and not scores.chance.beaten


def _check_teacher(scores: Scores) -> None:
    if scores.chance is None or not _at_chance(scores):
        return
    found = f"a loss of {scores.loss:.4g}"
    if scores.chance.score is not None and scores.accuracy is not None:
        found = f"an accuracy of {scores.accuracy:.1%}, where chance is {scores.chance.score:.1%},"
    elif scores.chance.score is not None:
        found += f", where a constant has {-scores.chance.score:.4g},"
    raise UserError(
        f"The dense model is no better than chance, so it cannot teach: it has {found} on "
        f"{scores.samples:,} training samples. Check its weights, the inputs' scaling and the "
        "labels; train it first (dense.epochs); or set distil=0."
    )
