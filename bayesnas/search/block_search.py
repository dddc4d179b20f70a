"""A search in the space of blocks: one prior on the supernet's branches and on its channels.

The supernet is cut as a model under compression is, early in its only training.
"""

from dataclasses import fields, replace
from functools import partial
from typing import Any

from bayesnas.compress.drawing import draw_widths
from bayesnas.compress.reduction import Reduction
from bayesnas.compress.settings import CompressSettings
from bayesnas.engine.descent import trainable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import CycleReport, Observer, State, within
from bayesnas.engine.scoring import Scores, reported
from bayesnas.engine.workload import Customs, Judged, Workload
from bayesnas.errors import UserError
from bayesnas.models.blocks.network import BlockNetwork
from bayesnas.models.blocks.reading import design_of, rebuilt
from bayesnas.models.blocks.space import WIDTHS, BlockSpace
from bayesnas.modules import copy_model
from bayesnas.search.block_policy import block_policy
from bayesnas.search.block_sizes import BlockSizes, absolute_budget
from bayesnas.search.result import AllCandidates, Contender, SearchResult, with_baseline
from bayesnas.search.sequel import Sequel
from bayesnas.search.settings import SearchSettings
from bayesnas.settings import Pruning
from bayesnas.surgery.prunable import Prunable
from bayesnas.surgery.stand_ins import Constant
from bayesnas.task import Batches
from bayesnas.train.block_recipe import begin_recipe, block_epochs
from bayesnas.train.block_training import BlockTraining
from bayesnas.train.epochs import train_epochs

COUNTED_MULTIPLE = 4  # of widths; under a budget of latency, they are what runs fast


class BlockSearch:
    """Making one refuses batches or a budget that cannot be used."""

    def __init__(
        self,
        space: BlockSpace,
        batches: Batches,
        settings: SearchSettings,
        hardware: Hardware,
        customs: Customs,
    ) -> None:
        settings.check_for_blocks()
        hardware.seed(settings.seed)
        # The supernet's size may have to be timed on a batch, so a small network meets them first.
        small = BlockNetwork(space.plain(WIDTHS[0]))
        self.work = work = Workload(small, batches, hardware, customs, ours=True)
        work.join_for_norms()
        if not work.task.labelled:
            raise UserError("The blocks learn from targets, and these batches have none.")
        settings = replace(settings, budget=absolute_budget(space, settings.budget))
        self.sizes, self._hardware = BlockSizes(space, settings, work, hardware), hardware
        macs = (self.sizes.plain() or small.architecture).sizes()["macs"] * work.example.samples
        epochs = settings.epochs or block_epochs(len(work.batches), macs)
        self.settings = replace(settings, epochs=epochs)
        self._start()
        if customs.score is not None:
            self._judge(self._finished(self._supernet))  # so that a wrong one is refused now

    def run(self, observer: Observer) -> SearchResult:
        if (state := observer.restore()) is not None:
            self._load(state)
        reduction, trainer = self.reduction, self.reduction.trainer
        trainer.observer, dense = observer, self._supernet.architecture
        reduction.use_gates(0, moving=self.settings.pull > 0)
        for report in reduction.cycle.run():
            self._drop_constants()
            self._report(report)
            trainer.save()
        reduction.use_gates(0)
        train_epochs(trainer, self._validated)
        observer.figure(trainer.step, "widths", partial(draw_widths, *self._widths()))

        found, ours = self._contender(self._finished(self._supernet))
        all_candidates = AllCandidates(**dense.sizes(), score=None)
        verdict = self.work.verdict(None, ours)
        result = SearchResult(**vars(found), dense=all_candidates, verdict=verdict)
        if not self.settings.baseline or (plain := self.sizes.plain()) is None:
            return result
        work = self.work
        training = BlockTraining(
            plain, work.batches, self.settings, self._hardware, work.task, work.customs
        )
        baseline, _ = self._contender(
            training.run(Sequel("baseline", trainer, state), work.validation)
        )
        return with_baseline(result, baseline)

    @property
    def _supernet(self) -> Any:
        return self.reduction.network.model

    def _start(self) -> None:
        work, settings = self.work, self.settings
        self._hardware.seed(settings.seed)
        work.model = BlockNetwork(self.sizes.supernet())
        work.place(work.model)
        network = Prunable(work.model, work.example, work.task)
        network.keep_at_least(block := self.sizes.space.multiple)
        usual = None if settings.budget.latency else COUNTED_MULTIPLE
        shared = {item.name: getattr(settings, item.name) for item in fields(Pruning)}
        shared["gate_lr"] = 0.0  # the prior alone moves the gates
        cutting = CompressSettings(
            **shared,
            finetune=settings.finetune or 0.0,
            softening=1.0,
            multiple=block if block > 1 else usual,
            onnx=settings.onnx,
            quantize=settings.quantize,
        )
        policy = partial(block_policy, network)
        self.reduction = Reduction(
            network, work, cutting, self._hardware, None, policy, self._finished
        )
        self._dense_widths = network.widths()
        trainer, named = self.reduction.trainer, trainable(network.model, "network")
        trainer.saved["space"] = self.sizes
        begin_recipe(trainer, network.model, named, settings.smoothing, work.customs)

    def _load(self, state: State) -> None:
        if not self.sizes.timed.equal(state["space.timed"]):
            self.sizes.load_state_dict(within(state, "space"))
            self._start()
        reduction, trainer = self.reduction, self.reduction.trainer
        trainer.load(state)
        reduction.follow()
        named = trainable(self._supernet, "network")
        begin_recipe(trainer, self._supernet, named, self.settings.smoothing, self.work.customs)
        trainer.load_stage(state)

    def _drop_constants(self) -> None:
        """A cut keeps a removed branch's mean, but every layer that reads it has a norm."""
        for module in self._supernet.modules():
            if isinstance(module, Constant):
                module.value.zero_()
        self.reduction.calibration.refresh_norms(self.reduction.calibration.few(0))

    def _finished(self, cut: Any) -> BlockNetwork:
        """Without what stands for its removed branches, which would count towards a latency."""
        self.work.place(network := rebuilt(cut))
        return network

    def _contender(self, network: BlockNetwork) -> tuple[Contender, Judged | None]:
        architecture, judged = network.architecture, self._judge(network)
        blocks = enumerate(architecture.blocks)
        chosen = {f"blocks.{i}": list(map(str, block.branches)) for i, block in blocks}
        model, score = self.work.placed_as_given(network), judged and judged.score
        return Contender(model, chosen, architecture, **architecture.sizes(), score=score), judged

    def _judge(self, network: BlockNetwork) -> Judged | None:
        return self.work.judge(
            network, lambda: self.work.placed_as_given(copy_model(network)), None
        )

    def _validated(self) -> Scores | None:
        return self.work.evaluate(self._supernet)

    def _widths(self) -> tuple[dict[str, int], dict[str, int]]:
        return self._dense_widths, self.reduction.network.widths()

    def _report(self, report: CycleReport) -> None:
        trainer, layers = self.reduction.trainer, self.reduction.parts.layers
        observer, step, design = trainer.observer, trainer.step, design_of(self._supernet)
        sizes, branches = design.sizes(), sum(len(block.branches) for block in design.blocks)
        observer.scalars(step, report.pooled(list(layers.values())).scalars(list(layers)))
        observer.scalars(step, {f"size/{name}": size for name, size in sizes.items()})
        line = f"{branches} branches, {sizes['params']:,} parameters, {sizes['macs']:,} MACs"
        scores = self._validated() if observer.wants_scores else None
        observer.log(f"cycle {report.cycle}: {line}{reported(observer, step, scores)}")
