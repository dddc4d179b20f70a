"""Where the time goes when a ResNet-18 is compressed to a quarter of its MACs."""

import copy
from typing import NamedTuple

from bayesnas.compress.pipeline import Compression
from bayesnas.compress.settings import CompressSettings
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.settings import Data
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.scoring import evaluate
from bayesnas.engine.trainer import Trainer
from bayesnas.models.resnet import resnet18
from bayesnas.runs.memory import reusing_memory
from bayesnas.settings import Budget, Training
from tools.benchmarks.timing import Stopwatch, now

MOST_SHARE = 0.15


class Case(NamedTuple):
    data: Data
    epochs: int


# A CPU gets a quarter of the pixels and 4 of the 10 default epochs, but all the cycles.
CASES = {"cpu": Case(Data("cifar10", size=16), 4), "cuda": Case(Data("cifar10"), 10)}


@reusing_memory()  # as in a command
def measure(device):
    """The dense model's one epoch of training, less its first steps, gives the baseline."""
    case = CASES[device]
    training = Training(epochs=1, lr=0.05, device=device)
    hardware = Hardware(training)
    hardware.seed(0)
    batches, validation, _ = make_loaders(load_dataset(case.data), 128, hardware)
    dense = Trainer(resnet18(), batches, training, hardware)
    dense.train(warm := 2)
    start = now(device)
    dense.train()
    fine_tuning = (now(device) - start) / (len(batches) - warm) * len(batches) * case.epochs

    settings = CompressSettings(case.epochs, budget=Budget(macs=0.25), device=device)
    start = now(device)
    job = Compression(copy.deepcopy(dense.model), batches, settings, hardware)
    job.trainer.train = steps = Stopwatch(job.trainer.train, device)
    result = job.run(Observer())
    seconds = now(device) - start
    row = {
        "epochs": case.epochs,
        "seconds": seconds,
        "share outside training steps": (share := 1 - steps.seconds / seconds),
        "speed/dense fine-tuning": fine_tuning / seconds,
        "MACs/dense": result.macs / result.dense.macs,
        "dense validation %": 100 * dense.evaluate(validation).accuracy,
        "validation %": 100 * evaluate(result.model, validation, dense.task, hardware).accuracy,
    }
    return row | {"ok": share <= MOST_SHARE and seconds < fine_tuning}


def run(device):
    yield measure(device)
