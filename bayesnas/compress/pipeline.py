"""From a model and batches to a smaller model of the same class."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from bayesnas.compress.distil import Distillation
from bayesnas.compress.drawing import draw_widths
from bayesnas.compress.format1 import OtherUnits, is_format_1, migrated, with_teacher
from bayesnas.compress.gated import GatedModel
from bayesnas.compress.limits import limits_of
from bayesnas.compress.parts import UnitParts, WeightParts
from bayesnas.compress.settings import CompressSettings
from bayesnas.compress.snapshots import Snapshots
from bayesnas.compress.whiten import Whitened
from bayesnas.engine.cycle import Cycle
from bayesnas.engine.descent import Descent, cosine, sgd, trainable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import CycleReport, Observer, State, within
from bayesnas.engine.policies import FixedPenalty, MeetBudget, PenaltyPolicy
from bayesnas.engine.progress import showing_progress
from bayesnas.engine.rounds import Calibration, PenalisedFit
from bayesnas.engine.scoring import reported
from bayesnas.engine.trainer import Stage, Trainer
from bayesnas.engine.workload import Customs, Workload, isolated, sort_keywords
from bayesnas.kernels.substitutes import substitutes_for
from bayesnas.modules import copy_model
from bayesnas.surgery.plan import Plan
from bayesnas.surgery.prunable import Prunable
from bayesnas.surgery.repair import Repair
from bayesnas.task import Batch, Batches, Figures


@dataclass
class Sized:
    """A trainable model, in eval mode. `widths` has each layer's outputs; 0 once it is gone."""

    model: nn.Module
    params: int
    macs: int
    widths: dict[str, int]
    score: float | None  # higher is better; None in a command that has no validation data


@dataclass
class CompressResult(Sized):
    dense: Sized
    plan: Plan  # from a dense instance of the class to `model`, over all compressions of it
    zeros: int  # weights that are zero but could not be cut out; `params` counts them
    left_whole: dict[str, str]  # the layers that keep all their outputs, and why
    sizes: dict[float, nn.Module]  # as they were just after their cut, without fine-tuning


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
            return compression.run(observer)


class Compression:
    """Making one refuses a model, batches or a budget that cannot be used.

    Steps are numbered through the dense stage, if there is one, the cycles and the fine-tuning.
    """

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
        self.network = network = Prunable(work.model, work.example, work.task)
        network.leave_whole(settings.kept_among(list(network.widths())), "named by keep")
        self.teacher, self.gated = work.model.eval(), GatedModel(network)
        self._dense = self._sizes()

        length = len(work.batches) * bool(trainable(network.model))
        self.start = (settings.dense.epochs or 0) * length
        steps = round((1 - settings.finetune) * settings.epochs * length)
        if settings.epochs and length:
            settings = replace(settings, cycles=min(settings.cycles, steps or 1))
        self.settings = settings
        self.trainer = trainer = Trainer(self.gated, work.batches, settings, hardware, work.task)
        trainer.total = self.start + settings.epochs * length
        self._warm = self.start + settings.warmup * steps
        self._calibration = Calibration(trainer, settings.curvature_samples)

        self.parts: UnitParts | WeightParts
        policy: PenaltyPolicy
        if settings.lambda_ is None:
            self.parts = UnitParts(self.gated, self._calibration, self._cut, settings)
            limits = limits_of(network, work, settings, hardware)
            policy = MeetBudget(self.parts.prior, limits, settings.pull)
        else:
            self.parts = WeightParts(self.gated, self._calibration, self._cut, settings)
            policy = FixedPenalty(self.parts.prior, settings, settings.lr)
        prior, span = self.parts.prior, (self._warm, self.start + steps, settings.cycles)
        fit = PenalisedFit(trainer, prior, policy, self.parts.shrink, *span) if steps else None
        self.cycle = Cycle(
            prior, self.parts, policy, settings.cycles, fit=fit, share=hardware.share
        )

        self.snapshots = Snapshots(network, settings.sizes)
        trainer.saved = {"network": network, "gate": self.gated.gate, "sizes": self.snapshots}
        trainer.saved |= {"cycle": self.cycle, "policy": policy}
        trainer.saved |= {"teacher": self.teacher} if self.start else {}
        self._begin_pruning()  # so that a wrong optimiser is refused now
        self._dense_score = None if self.start else self._score(self.teacher, Plan())

    def run(self, observer: Observer) -> CompressResult:
        trainer, settings = self.trainer, self.settings
        trainer.observer = observer
        if (state := observer.restore()) is not None:
            self._load_format_1(state) if is_format_1(state) else self._load(state)
        elif self.start:
            self._begin_dense()

        if self.start and trainer.step <= self.start and not self.cycle.done:
            self._use_gates(settings.dense.noise)
            self._train_until(self.start, "dense")
            trainer.hardware.share(self.network.model.buffers())
            self.teacher.load_state_dict(self.network.model.state_dict())
            self._begin_pruning()

        self._use_gates(settings.noise, moving=settings.lambda_ is None)
        for report in self.cycle.run():
            self._report(report)
            trainer.save()

        self._use_gates(settings.noise)
        if trainer.step == trainer.total:
            self._calibration.refresh_norms(self._calibration.draw(0))
        self._train_until(trainer.total, "fine-tuning", self.parts.holding())
        trainer.save()
        observer.figure(trainer.step, "widths", self._draw)
        return self._result()

    def _begin_dense(self) -> None:
        optimizer = sgd(self.settings, lr=self.settings.dense.lr)
        named, decay = trainable(self.network.model, "network"), cosine(0, self.start)
        descent = self.work.descent(named, optimizer, decay, self.start)
        self._begin(self.work.batches, self.trainer.figures, [descent])

    def _begin_pruning(self) -> None:
        settings, work, total = self.settings, self.work, self.trainer.total
        decay, optimizer, descents = cosine(self.start, total), sgd(settings), []
        # The published penalty's steps are sized to match those of SGD.
        if settings.whiten and settings.lambda_ is None:
            options = {name: getattr(settings, name) for name in ("lr", "momentum", "weight_decay")}
            optimizer = partial(Whitened, steps=total - self.start, **options)
        if total > self.start:
            named = trainable(self.network.model, "network")
            descents.append(work.descent(named, optimizer, decay, total - self.start))
        if total > self.start and settings.gate_lr:
            gates = sgd(settings, lr=settings.gate_lr, weight_decay=0)
            named = trainable(self.gated.gate, "gate")
            descents.append(Descent(named, gates, lambda step: decay(step) * (step >= self._warm)))
        task = work.task.softened(settings.softening)
        taught = Distillation(self.gated, self.teacher, task, work.batches, settings.distil)
        self._begin(taught.batches, taught, descents)

    def _begin(
        self, batches: Batches, objective: Callable[[Batch], Figures], descents: list[Descent]
    ) -> None:
        def counted(batch: Batch) -> Figures:
            self.gated.samples = batch.samples
            return objective(batch)

        context = substitutes_for(self.network.model, autocast=self.trainer.hardware.mixed)
        self.trainer.begin(Stage(batches, counted, descents, context))

    def _load(self, state: State) -> None:
        self.trainer.load(state)
        self.work.place(self.network.model)
        self.gated.follow()
        in_dense_stage = self.start and self.trainer.step <= self.start and not self.cycle.done
        self._begin_dense() if in_dense_stage else self._begin_pruning()
        self.trainer.load_momenta(state)

    def _load_format_1(self, state: State) -> None:
        batches, of_units = self._calibration.draw(0), self.settings.lambda_ is None
        try:
            self._load(migrated(state, self.network, batches, of_units))
        except OtherUnits:
            self.trainer.observer.log("This model's units have changed, so pruning starts again.")
            taught = with_teacher(state, self.network) if state["step"] > self.start else {}
            if taught := within(taught, "teacher"):
                self.teacher.load_state_dict(taught)
                self.network.model.load_state_dict(taught)
                self.trainer.step = self.start
            elif self.start:
                self._begin_dense()
        # What the class does not tolerate has come back, so the last cycle may have to run again.
        if not self.cycle.policy.met():
            self.cycle.done = min(self.cycle.done, self.cycle.rounds - 1)

    def _cut(self, keep: Tensor, repair: Repair) -> None:
        plan = self.network.cut(keep, repair)
        # Each rank has fitted the cut on its own samples; all take the first one's.
        self.work.place(self.network.model)
        self.gated.follow()
        self.snapshots.take(self.network)
        self.trainer.follow(lambda name, state: plan.part(name.removeprefix("network."), state))

    def _use_gates(self, noise: float, *, moving: bool = False) -> None:
        self.gated.active, self.gated.noise = moving or noise > 0, noise
        self.gated.learning = moving and self.settings.gate_lr > 0

    def _train_until(self, end: int, stage: str, after: Callable[[], None] | None = None) -> None:
        trainer, length = self.trainer, len(self.trainer.batches)
        while trainer.step < end:
            epoch = trainer.step // length + 1
            trainer.train(epoch * length, after)
            scores = self._validated(trainer.step)
            trainer.observer.log(f"epoch {epoch}/{trainer.total // length}: {stage}{scores}")

    def _validated(self, step: int) -> str:
        if not self.trainer.observer.wants_scores:
            return ""
        scores = self.work.evaluate(self.network.model, self.teacher)
        return reported(self.trainer.observer, step, scores)

    def _report(self, report: CycleReport) -> None:
        observer, now, layers = self.trainer.observer, self._sizes(), self.parts.layers
        step = self.trainer.step
        if self.trainer.total == self.start:  # without training, the cycles are the progress
            observer.progress(step := self.start + report.cycle, self.start + self.cycle.rounds)
        sizes = {"params": now["params"], "macs": now["macs"], "zeros": self._zeros()}
        observer.scalars(step, report.pooled(list(layers.values())).scalars(list(layers)))
        observer.scalars(step, {f"size/{name}": size for name, size in sizes.items()})
        observer.scalars(step, {f"width/{name}": n for name, n in now["widths"].items()})
        line = f"{now['params']:,} parameters, {now['macs']:,} MACs"
        line += f", {sizes['zeros']:,} zeros" if self.settings.lambda_ else ""
        observer.log(f"cycle {report.cycle}: {line}{self._validated(step)}")

    def _result(self) -> CompressResult:
        network, teacher = self.network, self.teacher
        self.trainer.hardware.share(network.model.buffers())
        dense_score = self._score(teacher, Plan()) if self.start else self._dense_score
        dense = Sized(self._handed_back(teacher, Plan()), **self._dense, score=dense_score)
        taken = self.snapshots.taken
        return CompressResult(
            model := self._handed_back(network.model, network.plan),
            **self._sizes(),
            score=self._score(network.model, network.plan),
            dense=dense,
            plan=Plan.of(model),
            zeros=self._zeros(),
            left_whole=network.left_whole,
            sizes={x: self._handed_back(taken[x].model, taken[x].plan) for x in taken},
        )

    def _handed_back(self, trained: nn.Module, plan: Plan) -> nn.Module:
        """A new copy of the user's model, cut by `plan`, with the values of `trained`."""
        model = plan.apply(copy_model(self.work.given))
        model.load_state_dict(trained.state_dict())
        if plan != Plan():
            Plan.of(self.work.given).then(plan).mark(model)
        return self.work.placed_as_given(model)

    def _score(self, trained: nn.Module, plan: Plan) -> float | None:
        return self.work.score(trained, partial(self._handed_back, trained, plan), self.teacher)

    def _sizes(self) -> dict[str, Any]:
        network = self.network
        params, macs = (int(cost(network.keep)) for cost in (network.params, network.macs))
        return {"params": params, "macs": macs, "widths": network.widths()}

    def _zeros(self) -> int:
        return sum(int((weight == 0).sum()) for weight in self.network.layer_weights().values())

    def _draw(self) -> object:
        return draw_widths(self._dense["widths"], self.network.widths())
