"""One way down from the dense network: its gates, its training and its cycle."""

from collections.abc import Callable

from torch import Tensor, nn

from bayesnas.bayes.budget import Limit
from bayesnas.bayes.priors import Prior
from bayesnas.compress.distil import Distillation
from bayesnas.compress.gated import GatedModel
from bayesnas.compress.latency_limit import Finish
from bayesnas.compress.limits import limits_of
from bayesnas.compress.parts import UnitParts, WeightParts
from bayesnas.compress.settings import CompressSettings
from bayesnas.compress.snapshots import Snapshots
from bayesnas.compress.whiten import whitened
from bayesnas.engine.cycle import Cycle
from bayesnas.engine.descent import Descent, cosine, sgd, trainable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.policies import FixedPenalty, MeetBudget, PenaltyPolicy
from bayesnas.engine.rounds import Calibration, PenalisedFit
from bayesnas.engine.scoring import Scores
from bayesnas.engine.trainer import Stage, Trainer
from bayesnas.engine.workload import Workload
from bayesnas.errors import UserError
from bayesnas.kernels.substitutes import substitutes_for
from bayesnas.surgery.prunable import Prunable
from bayesnas.surgery.repair import Repair
from bayesnas.task import Batch, Batches, Figures

# With less, a trained model's norm statistics are better than any that we could measure.
LEAST_BATCH_FOR_NORMS, LEAST_SAMPLES_FOR_NORMS = 8, 128
FOLDS_A_CYCLE = 6


class Reduction:
    """Steps are numbered through the dense stage, which ends at `start`, the cycles and the
    fine-tuning. The settings must leave no length open.
    """

    def __init__(
        self,
        network: Prunable,
        work: Workload,
        settings: CompressSettings,
        hardware: Hardware,
        snapshots: Snapshots | None = None,
        meet_budget: Callable[..., PenaltyPolicy] = MeetBudget,
        finish: Finish | None = None,
    ) -> None:
        assert settings.cycles and settings.curvature_samples
        self.snapshots = snapshots or Snapshots(network, settings.sizes)
        self.network, self.work, self.settings = network, work, settings
        self.gated = GatedModel(network)
        self.trainer = trainer = Trainer(self.gated, work.batches, settings, hardware, work.task)
        self.start = (settings.dense.epochs or 0) * len(work.batches)
        steps = round((1 - settings.finetune) * trainer.total)
        self.fine_tunes = steps < trainer.total
        trainer.total += self.start
        self._warm = self.start + settings.warmup * steps
        self.limits: list[Limit] = []
        self.calibration = Calibration(trainer, settings.curvature_samples)

        self.parts: UnitParts | WeightParts
        policy: PenaltyPolicy
        if settings.lambda_ is None:
            self.parts = UnitParts(
                self.gated, self.calibration, self._cut, settings, self.snapshots, work.place
            )
            self.limits = limits_of(network, work, settings, hardware, finish)
            try:
                policy = meet_budget(self.parts.prior, self.limits, settings.pull)
            except UserError as error:
                raise UserError(f"{error}{_whole_layers(network)}") from None
        else:
            self.parts = WeightParts(self.gated, self.calibration, self._cut, settings)
            policy = FixedPenalty(self.parts.prior, settings, settings.lr)
        prior, span = self.parts.prior, (self._warm, self.start + steps, settings.cycles)
        # Under a budget, steps before the first cut would be the slowest, and repair nothing.
        at_once = settings.lambda_ is None
        fit = PenalisedFit(trainer, prior, policy, self._shrink, *span, at_once)
        self.fit = fit if steps else None
        self._fold_every = max(int(fit.end_of(2) - fit.end_of(1)) // FOLDS_A_CYCLE, 1)
        self.cycle = Cycle(
            prior, self.parts, policy, settings.cycles, fit=self.fit, share=hardware.share
        )
        trainer.saved = {"network": network, "gate": self.gated.gate, "sizes": self.snapshots}
        trainer.saved |= {"cycle": self.cycle, "policy": policy}

    @property
    def in_dense_stage(self) -> bool:
        return bool(self.start) and self.trainer.step <= self.start and not self.cycle.done

    def begin_dense(self) -> None:
        optimizer = sgd(self.settings, lr=self.settings.dense.lr)
        named, decay = trainable(self.network.model, "network"), cosine(0, self.start)
        descent = self.work.descent(named, optimizer, decay, self.start)
        self.trainer.begin(self._stage(self.work.batches, self.trainer.figures, [descent]))

    def begin_pruning(self, teacher: nn.Module, scores: Scores | None) -> None:
        """`scores` are the teacher's, on training data. Only training needs them."""
        settings, work = self.settings, self.work
        task = work.task.softened(settings.softening)
        batch, samples = work.example.samples, work.example.samples * len(work.batches)
        # A command must resume exactly, and a lesson's last bits depend on its batch.
        kept = samples if work.customs.split and (settings.epochs or 0) > 1 else 0
        taught = Distillation(self.gated, teacher, task, work.batches, settings.distil, kept)
        self.distillation = taught
        stage = self._stage(taught.batches, taught, self._descents())
        stage.guard = work.guard(stage.descents, settings, scores) if scores else None
        few = batch < LEAST_BATCH_FOR_NORMS or samples < LEAST_SAMPLES_FOR_NORMS
        stage.holds_norms = settings.safeguards and few
        self.trainer.begin(stage)
        if not settings.epochs:
            self.calibration.loss = lambda x: (
                work.on_training_data(self.network.model, x, teacher).loss
            )

    def use_gates(self, noise: float, *, moving: bool = False) -> None:
        self.gated.learning = moving and self.settings.gate_lr > 0
        self.gated.active, self.gated.noise = self.gated.learning or noise > 0, noise

    def finish_without_training(self) -> None:
        """The last cut has changed what the norms see."""
        self.use_gates(0)
        self.calibration.refresh_norms(self.calibration.few(0))

    def follow(self) -> None:
        """After the network has been replaced by a smaller one."""
        # Each rank has fitted the cut on its own samples; all take the first one's.
        self.work.place(self.network.model)
        self.gated.follow()

    def _descents(self) -> list[Descent]:
        settings, steps = self.settings, self.trainer.total - self.start
        if not steps:
            return []
        decay = cosine(self.start, self.trainer.total)
        weight_decay = 0.0 if self.work.guards(settings) else settings.weight_decay
        optimizer = sgd(settings, weight_decay=weight_decay)
        # The published penalty's steps are sized to match those of SGD.
        if settings.whiten and settings.lambda_ is None:
            optimizer = whitened(settings, steps, weight_decay=weight_decay)
        named = trainable(self.network.model, "network")
        descents = [self.work.descent(named, optimizer, decay, steps)]
        if settings.gate_lr:
            named, gates = (
                trainable(self.gated.gate, "gate"),
                sgd(settings, lr=settings.gate_lr, weight_decay=0),
            )
            descents.append(Descent(named, gates, lambda step: decay(step) * (step >= self._warm)))
        return descents

    def _stage(
        self, batches: Batches, objective: Callable[[Batch], Figures], descents: list[Descent]
    ) -> Stage:
        def counted(batch: Batch) -> Figures:
            self.gated.samples = batch.samples
            return objective(batch)

        context = substitutes_for(self.network.model, autocast=self.trainer.hardware.mixed)
        return Stage(batches, counted, descents, context)

    def _shrink(self, prior: Prior, step: Tensor | float) -> None:
        """Gates that only glide need not slow every step: now and then they go into the weights."""
        if self.settings.lambda_ is not None or self.gated.active:
            self.parts.shrink(prior, step)
        elif self.settings.pull and (self.trainer.step + 1) % self._fold_every == 0:
            self.parts.shrink(prior, step * self._fold_every)
            self.gated.fold()

    def _cut(self, keep: Tensor, repair: Repair) -> None:
        plan = self.network.cut(keep, repair)
        self.follow()
        self.snapshots.take(self.network)
        self.trainer.follow(lambda name, state: plan.part(name.removeprefix("network."), state))


def _whole_layers(network: Prunable) -> str:
    """A few of those that keep a network large, with the reasons."""
    whole = [f"{name} ({why})" for name, why in network.left_whole.items() if "output" not in why]
    return f" Left whole: {', '.join(whole[:3])}{', ...' * (len(whole) > 3)}." if whole else ""
