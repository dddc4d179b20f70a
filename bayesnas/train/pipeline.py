"""From an architecture and batches to a trained network."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bayesnas.compress.whiten import whitened
from bayesnas.engine.descent import Descent, cosine, sgd, trainable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.trainer import Stage, Trainer
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.models.architecture import Architecture
from bayesnas.models.blocks.design import BlockArchitecture
from bayesnas.models.blocks.network import BlockNetwork
from bayesnas.models.cells import FoundNetwork
from bayesnas.runs.drawing import draw_cells
from bayesnas.settings import from_keywords
from bayesnas.task import Batch, Batches, Figures, task_for
from bayesnas.task.batch import check_batches, tensors_in
from bayesnas.train.block_training import BlockTraining, with_block_recipe
from bayesnas.train.epochs import resume, train_epochs
from bayesnas.train.settings import TrainSettings


@dataclass
class TrainResult:
    """The model is in eval mode, without its auxiliary head."""

    model: FoundNetwork | BlockNetwork
    params: int
    macs: int


def build(source: Architecture | BlockArchitecture | str | Path) -> FoundNetwork | BlockNetwork:
    """The untrained network of an architecture, or of the one in a file or a run folder."""
    found = Architecture.load(source) if isinstance(source, str | Path) else source
    with torch.random.fork_rng([]):
        return FoundNetwork(found) if isinstance(found, Architecture) else BlockNetwork(found)


def train(
    architecture: Architecture | BlockArchitecture, batches: Batches, **keywords: Any
) -> TrainResult:
    """Build and train the network. The keywords are the fields of `TrainSettings`.

    It comes back on the device of the batches.
    """
    settings = from_keywords(TrainSettings, keywords)
    with Hardware(settings).isolated() as hardware:
        if isinstance(architecture, Architecture):
            result = CellTraining(architecture, batches, settings, hardware).run(Observer())
        else:
            training = BlockTraining(architecture, batches, with_block_recipe(settings), hardware)
            result = TrainResult(training.run(Observer()), **architecture.sizes())
        if hardware.on_gpu:
            result.model.to(tensors_in(next(iter(batches)))[0].device)
        return result


class CellTraining:
    def __init__(
        self,
        architecture: Architecture,
        batches: Batches,
        settings: TrainSettings,
        hardware: Hardware,
    ) -> None:
        check_batches(batches)
        # Nothing in them is left open from here on.
        self.settings: Any = settings.following(architecture.recipe(), architecture.dataset)
        last_norm = settings.last_norm and architecture.space == "darts"
        layout = replace(architecture.network, **settings.network.given(), last_norm=last_norm)
        self.architecture = replace(architecture, network=layout)
        hardware.seed(settings.seed)
        self.model = FoundNetwork(self.architecture, auxiliary=bool(self.settings.auxiliary))
        hardware.place(self.model)
        task = task_for(self.model, next(iter(batches)), settings.loss)
        self._smoothed = task.smoothed(self.settings.smoothing or 0)
        self.trainer = trainer = Trainer(self.model, batches, self.settings, hardware, task)

        def stepped(step: int) -> float:
            return self.settings.lr_decay ** (step // len(batches))

        decay = stepped if self.settings.lr_decay else cosine(0, trainer.total)
        optimizer = (
            whitened(self.settings, trainer.total) if self.settings.whiten else sgd(self.settings)
        )
        descent = Descent(trainable(self.model), optimizer, decay)
        trainer.begin(Stage(batches, self.objective, [descent]))

    def objective(self, batch: Batch) -> Figures:
        self.model.drop_path = self.settings.drop_path * self.trainer.step / self.trainer.total
        outputs = batch.run(self.model)
        heads = (outputs,) if isinstance(outputs, Tensor) else outputs
        main, *others = (self._smoothed.figures(head, batch) for head in heads)
        added = sum(self.settings.auxiliary * other.loss for other in others)
        return main._replace(loss=main.loss + added)

    def run(self, observer: Observer, validation: Batches | None = None) -> TrainResult:
        resume(trainer := self.trainer, observer)
        train_epochs(trainer, lambda: trainer.evaluate(validation) if validation else None)
        observer.figure(trainer.step, "cell", lambda: draw_cells(self.architecture))
        self.model.auxiliary, self.model.drop_path = None, 0.0
        shape = self.architecture.network.input_shape
        model, example = self.model.eval(), torch.zeros(1, *shape, device=trainer.hardware.device)
        return TrainResult(model, count_params(model), count_macs(model, example))
