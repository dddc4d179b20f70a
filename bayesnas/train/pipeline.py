"""From an architecture and batches to a trained network."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bayesnas.engine.hardware import Hardware
from bayesnas.engine.losses import loss_of
from bayesnas.engine.observer import Observer
from bayesnas.engine.trainer import Batches, Trainer
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.models.architecture import Architecture
from bayesnas.models.cells import FoundNetwork
from bayesnas.runs.drawing import draw_cells
from bayesnas.train.settings import TrainSettings


@dataclass
class TrainResult:
    """The model is in eval mode, without its auxiliary head."""

    model: FoundNetwork
    params: int
    macs: int


def train(architecture: Architecture, batches: Batches, **settings: Any) -> TrainResult:
    """Build and train the network. The keywords are the fields of `TrainSettings`."""
    checked = TrainSettings(**settings)
    with torch.random.fork_rng():
        return CellTrainer(architecture, batches, checked, Hardware(checked)).run(Observer())


class CellTrainer(Trainer):
    model: FoundNetwork
    settings: Any  # `TrainSettings` in which nothing is left open

    def __init__(
        self,
        architecture: Architecture,
        batches: Batches,
        settings: TrainSettings,
        hardware: Hardware,
    ) -> None:
        settings = settings.following(architecture.space, architecture.dataset)
        layout = replace(architecture.network, **settings.network.given())
        self.architecture = replace(architecture, network=layout)
        hardware.seed(settings.seed)
        model = FoundNetwork(self.architecture, auxiliary=bool(settings.auxiliary))
        super().__init__(model, batches, settings, hardware)

    @property
    def decay(self) -> float:
        factor = self.settings.lr_decay
        return factor ** (self.step // len(self.batches)) if factor else super().decay

    def objective(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        settings = self.settings
        self.model.drop_path = settings.drop_path * self.step / self.total
        outputs = self.model(inputs)
        heads = (outputs,) if isinstance(outputs, Tensor) else outputs
        main, *others = (
            loss_of(settings.loss, head, targets, settings.smoothing) for head in heads
        )
        return main + settings.auxiliary * others[0] if others else main, heads[0]

    def run(self, observer: Observer, validation: Batches | None = None) -> TrainResult:
        self.observer = observer
        if (state := observer.restore()) is not None:
            self.load(state)
        for epoch in range(self.step // len(self.batches) + 1, self.settings.epochs + 1):
            self.train(epoch * len(self.batches))
            observer.log(f"epoch {epoch}/{self.settings.epochs}{self.validate(validation)}")
        self.save()
        observer.figure(self.step, "cell", lambda: draw_cells(self.architecture))
        self.hardware.share(self.model.buffers())
        self.model.auxiliary, self.model.drop_path = None, 0.0
        example = torch.zeros(
            1, *self.architecture.network.input_shape, device=self.hardware.device
        )
        model = self.model.eval()
        return TrainResult(model, count_params(model), count_macs(model, example))
