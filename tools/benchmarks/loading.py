"""The share of an epoch that goes to loading and augmenting data in memory."""

from typing import NamedTuple

import torch

from bayesnas.data.dataset import Augmentation, Dataset, Split
from bayesnas.data.loader import TrainingLoader
from bayesnas.data.sources import PHOTOS
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.trainer import Trainer
from bayesnas.models.cells import space
from bayesnas.models.lenet import lenet5, lenet300
from bayesnas.models.resnet import resnet20, resnet33
from bayesnas.runs.memory import reusing_memory
from bayesnas.settings import Training
from tools.benchmarks.timing import now

MOST_SHARE = 0.05


class Case(NamedTuple):
    build: object
    shape: tuple[int, ...]
    batch: int
    steps: int
    augmentation: Augmentation = Augmentation()


CASES = {
    "LeNet-300-100": Case(lenet300, (1, 28, 28), 128, 400),
    "LeNet-300-100, batch 8": Case(lenet300, (1, 28, 28), 8, 800),
    "LeNet-300-100, batch 256": Case(lenet300, (1, 28, 28), 256, 200),
    "LeNet-5": Case(lenet5, (1, 28, 28), 128, 100),
    "LeNet-5, augmented": Case(lambda: lenet5((3, 32, 32)), (3, 32, 32), 128, 60, PHOTOS),
    "ResNet-20, augmented": Case(resnet20, (3, 32, 32), 128, 8, PHOTOS),
    "ResNet-20 at 224 px, augmented": Case(resnet20, (3, 224, 224), 8, 4, PHOTOS),
    "ResNet-33, shifted": Case(resnet33, (1, 3000), 8, 4, Augmentation(shift=0.1)),
    "supernet, augmented": Case(lambda: space("darts", (3, 32, 32), 4), (3, 32, 32), 8, 4, PHOTOS),
}


def noise(case):
    channels, *extent = case.shape
    count = case.batch * case.steps
    inputs = torch.randint(256, (count, *extent, channels), dtype=torch.uint8)
    split = Split(inputs if len(extent) == 2 else inputs.float(), torch.randint(4, (count,)))
    moments = torch.full([channels], 0.5), torch.full([channels], 0.3 if len(extent) == 2 else 70)
    return Dataset("noise", [], split, None, None, *moments, case.augmentation, *[case.shape] * 2)


class TimedLoader(TrainingLoader):
    seconds = 0.0

    def starting_at(self, index):
        device = self.targets.device.type
        start = now(device)
        for batch in super().starting_at(index):
            self.seconds += now(device) - start
            yield batch
            start = now(device)


def run(device, cases=CASES):
    """Each is timed inside the training loop, in its second epoch."""
    settings = Training(epochs=2, lr=0.001, device=device)
    for name, case in cases.items():
        loader = TimedLoader(noise(case), case.batch, device)
        trainer = Trainer(case.build(), loader, settings, Hardware(settings))
        with reusing_memory():  # as in a command
            trainer.train(len(loader))
            loader.seconds, start = 0.0, now(device)
            trainer.train()
        share = loader.seconds / (now(device) - start)
        speed = case.batch * case.steps / loader.seconds
        yield {"case": name, "samples/s": speed, "share": share, "ok": share < MOST_SHARE}
