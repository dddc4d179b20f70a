"""Running the stages of a reduction, with their log lines, figures and checkpoints."""

from collections.abc import Callable

from torch import nn

from bayesnas.compress.curve import Curve
from bayesnas.compress.outlook import Outlook
from bayesnas.compress.parts import UnitParts
from bayesnas.compress.reduction import Reduction
from bayesnas.compress.result import judged, sizes_of, zeros_of
from bayesnas.engine.observer import CycleReport
from bayesnas.engine.scoring import reported
from bayesnas.engine.workload import Judged
from bayesnas.surgery.prunable import Prunable

NEGLIGIBLE = 0.003  # of the dense model's accuracy or loss


class Stages:
    """Each goes on from the trainer's step."""

    def __init__(self, reduction: Reduction, teacher: nn.Module) -> None:
        self._reduction, self._teacher = reduction, teacher
        self._trainer, self._settings = reduction.trainer, reduction.settings
        self._untrained: Judged | None = None
        self._outlook = Outlook(reduction, teacher)
        self._preview: Prunable | None = None  # of the final size, from the first measurement
        settings, parts = self._settings, reduction.parts
        several = settings.epochs and reduction.cycle.rounds > 1
        if several and isinstance(parts, UnitParts) and settings.budget.latency is None:
            parts.before_first_cut = self._cut_preview

    def train_dense(self) -> None:
        """Its result becomes the teacher."""
        reduction = self._reduction
        reduction.use_gates(self._settings.dense.noise)
        self._train_until(reduction.start, "dense")
        self._trainer.hardware.share(reduction.network.model.buffers())
        self._teacher.load_state_dict(reduction.network.model.state_dict())

    def prune_and_fine_tune(self) -> None:
        trainer, settings, reduction = self._trainer, self._settings, self._reduction
        reduction.use_gates(settings.noise, moving=settings.lambda_ is None)
        for report in reduction.cycle.run():
            self._report(report)
            if settings.epochs:
                self._look_ahead(report.cycle)
            trainer.save()

        if not reduction.fine_tunes:
            reduction.finish_without_training()
        reduction.use_gates(settings.noise)
        self._train_until(trainer.total, "fine-tuning", reduction.parts.holding())
        trainer.save()
        trainer.hardware.share(reduction.network.model.buffers())

    def may_have_harmed(self, before: Judged, after: Judged) -> bool:
        """Whether a careful cut without training could be better, which is slow to find out.

        It gains less on the first measurement's cut than half of what that one loses.
        """
        lost, untrained = before.score - after.score, self._untrained
        negligible = NEGLIGIBLE * abs(before.score) if after.scores else 0
        mended = (before.score - untrained.score) / 2 if untrained else 0
        return after.rank < before.rank and not lost < max(negligible, mended)

    def _cut_preview(self, curve: Curve) -> None:
        self._preview = curve.within(self._reduction.limits)

    def _look_ahead(self, cycle: int) -> None:
        reduction, settings, observer = self._reduction, self._settings, self._trainer.observer
        preview, self._preview = self._preview, None
        if cycle == reduction.cycle.done == reduction.cycle.rounds == 1 and reduction.limits:
            preview = reduction.network
        if preview and settings.safeguards and self._trainer.step == reduction.start:
            self._untrained = judged(reduction.work, preview, self._teacher)
        if preview and observer.wants_scores:  # someone is watching
            self._outlook.measure(preview)
        observer.expect(self._outlook.stretches())

    def _train_until(self, end: int, stage: str, after: Callable[[], None] | None = None) -> None:
        trainer, length = self._trainer, len(self._trainer.batches)
        while trainer.step < end:
            epoch = trainer.step // length + 1
            trainer.train(epoch * length, after)
            scores = self._validated(trainer.step)
            trainer.observer.log(f"epoch {epoch}/{trainer.total // length}: {stage}{scores}")

    def _validated(self, step: int) -> str:
        observer, work = self._trainer.observer, self._reduction.work
        model = self._reduction.network.model
        scores = work.evaluate(model, self._teacher) if observer.wants_scores else None
        return reported(observer, step, scores)

    def _report(self, report: CycleReport) -> None:
        observer, step, reduction = self._trainer.observer, self._trainer.step, self._reduction
        now, layers = sizes_of(network := reduction.network), reduction.parts.layers
        if not self._settings.epochs:  # the cycles are then the progress
            step = reduction.start + report.cycle
            observer.progress(step, reduction.start + reduction.cycle.rounds)
        sizes = {"params": now["params"], "macs": now["macs"], "zeros": zeros_of(network)}
        observer.scalars(step, report.pooled(list(layers.values())).scalars(list(layers)))
        observer.scalars(step, {f"size/{name}": size for name, size in sizes.items()})
        observer.scalars(step, {f"width/{name}": n for name, n in now["widths"].items()})
        line = f"{now['params']:,} parameters, {now['macs']:,} MACs"
        line += f", {sizes['zeros']:,} zeros" if self._settings.lambda_ else ""
        observer.log(f"cycle {report.cycle}: {line}{self._validated(step)}")
