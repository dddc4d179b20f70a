"""Training a chain of blocks from scratch."""

from dataclasses import replace
from typing import Any, TypeVar

from bayesnas.engine.descent import trainable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.trainer import Trainer
from bayesnas.engine.workload import Customs
from bayesnas.errors import UserError
from bayesnas.models.blocks.design import BlockArchitecture
from bayesnas.models.blocks.network import BlockNetwork
from bayesnas.task import Batches, Task, task_for
from bayesnas.task.batch import check_batches
from bayesnas.train.block_recipe import begin_recipe, block_defaults, block_epochs
from bayesnas.train.epochs import resume, train_epochs
from bayesnas.train.settings import TrainSettings

Settings = TypeVar("Settings", bound=TrainSettings)


class BlockTraining:
    """`settings` are those of a search, or of `train` with its recipe filled in."""

    def __init__(
        self,
        architecture: BlockArchitecture,
        batches: Batches,
        settings: Any,
        hardware: Hardware,
        task: Task | None = None,
        customs: Customs | None = None,
    ) -> None:
        check_batches(batches)
        hardware.seed(settings.seed)
        self.model = BlockNetwork(architecture)
        hardware.place(self.model)
        first = next(iter(batches))
        task = task or task_for(self.model, first, settings.loss)
        macs = architecture.sizes()["macs"] * task.load(first).samples
        settings = replace(settings, epochs=settings.epochs or block_epochs(len(batches), macs))
        self.trainer = Trainer(self.model, batches, settings, hardware, task)
        begin_recipe(self.trainer, self.model, trainable(self.model), settings.smoothing, customs)

    def run(self, observer: Observer, validation: Batches | None = None) -> BlockNetwork:
        resume(self.trainer, observer)
        train_epochs(
            self.trainer, lambda: self.trainer.evaluate(validation) if validation else None
        )
        self.model.fold_unit()
        return self.model.eval()


def with_block_recipe(settings: Settings) -> Settings:
    """`network` is passed over, as `preset=quick` sets it for any architecture."""
    for name in "drop_path", "auxiliary", "lr_decay":
        if getattr(settings, name):
            raise UserError(f"{name} is for networks of cells, and this one is a chain of blocks.")
    return settings.filled(block_defaults())
