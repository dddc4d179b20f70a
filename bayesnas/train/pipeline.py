"""From an architecture and batches to a trained network."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bayesnas.engine.descent import Descent, cosine, sgd, trainable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.scoring import reported
from bayesnas.engine.trainer import Stage, Trainer
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.models.architecture import Architecture
from bayesnas.models.cells import FoundNetwork
from bayesnas.runs.drawing import draw_cells
from bayesnas.settings import from_keywords
from bayesnas.task import Batch, Batches, Figures, task_for
from bayesnas.task.batch import check_batches
from bayesnas.train.settings import TrainSettings


@dataclass
class TrainResult:
    """The model is in eval mode, without its auxiliary head."""

    model: FoundNetwork
    params: int
    macs: int


def train(architecture: Architecture, batches: Batches, **keywords: Any) -> TrainResult:
    """Build and train the network. The keywords are the fields of `TrainSettings`."""
    settings = from_keywords(TrainSettings, keywords)
    with Hardware(settings).isolated() as hardware:
        return CellTraining(architecture, batches, settings, hardware).run(Observer())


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
        layout = replace(architecture.network, **settings.network.given())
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
        descent = Descent(trainable(self.model), sgd(self.settings), decay)
        trainer.begin(Stage(batches, self.objective, [descent]))

    def objective(self, batch: Batch) -> Figures:
        self.model.drop_path = self.settings.drop_path * self.trainer.step / self.trainer.total
        outputs = batch.run(self.model)
        heads = (outputs,) if isinstance(outputs, Tensor) else outputs
        main, *others = (self._smoothed.figures(head, batch) for head in heads)
        added = sum(self.settings.auxiliary * other.loss for other in others)
        return main._replace(loss=main.loss + added)

    def run(self, observer: Observer, validation: Batches | None = None) -> TrainResult:
        trainer, epochs, length = self.trainer, self.settings.epochs, len(self.trainer.batches)
        trainer.observer = observer
        if (state := observer.restore()) is not None:
            trainer.load(state)
            trainer.load_stage(state)
        for epoch in range(trainer.step // length + 1, epochs + 1):
            trainer.train(epoch * length)
            scores = trainer.evaluate(validation) if validation else None
            observer.log(f"epoch {epoch}/{epochs}{reported(observer, trainer.step, scores)}")
        trainer.save()
        observer.figure(trainer.step, "cell", lambda: draw_cells(self.architecture))
        trainer.hardware.share(self.model.buffers())
        self.model.auxiliary, self.model.drop_path = None, 0.0
        shape = self.architecture.network.input_shape
        model, example = self.model.eval(), torch.zeros(1, *shape, device=trainer.hardware.device)
        return TrainResult(model, count_params(model), count_macs(model, example))
