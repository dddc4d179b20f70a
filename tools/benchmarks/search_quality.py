"""Compare search settings by the validation accuracy of their cells after a short retraining.

    python -m tools.benchmarks.search_quality default curvature=diagonal random

It runs on CIFAR-10 at 16 px and never reads the test split. `random` draws a cell within the
same limits as a search's.
"""

import argparse
import ast
import statistics
from dataclasses import replace

import torch

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader, TrainingLoader
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.models.supernet import DartsSupernet
from bayesnas.search.pipeline import Search
from bayesnas.search.settings import SearchSettings
from bayesnas.settings import Data, Network
from bayesnas.train.pipeline import CellTrainer
from bayesnas.train.settings import TrainSettings

SEARCH_SAMPLES = 16_000


def find_cell(variant, dataset, seed):
    pairs = [part.split("=") for part in variant.split(",") if "=" in part]
    changes = {key: value if value.isalpha() else ast.literal_eval(value) for key, value in pairs}
    defaults = {"epochs": 1, "cycles": 6, "curvature_samples": 256, "seed": seed}
    settings = SearchSettings(**defaults | changes)
    hardware = Hardware(settings)
    hardware.seed(seed)
    subset = replace(dataset, train=dataset.train.subset(torch.arange(SEARCH_SAMPLES)))
    supernet = DartsSupernet(dataset.shape, len(dataset.classes), cells=5)
    search = Search(supernet, TrainingLoader(subset, 64, hardware.device), settings, hardware)
    if variant != "random":
        return search.run(Observer()).architecture
    alive = search.cycle.controller.admit(torch.randperm(len(search.prior.alive)), progress=1)
    return supernet.derive(alive, search.prior.variance(), search.layout)


def validation_accuracy(architecture, dataset, seed):
    network = Network(cells=5, channels=16)
    settings = TrainSettings(epochs=2, lr=0.1, drop_path=0, auxiliary=0, network=network, seed=seed)
    hardware = Hardware(settings)
    batches = TrainingLoader(dataset, 64, hardware.device)
    trainer = CellTrainer(architecture, batches, settings, hardware)
    trainer.run(Observer())
    return trainer.evaluate(Loader(dataset, dataset.validation, 250, hardware.device))["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="+", help="default, random, or KEY=VALUE,KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    dataset = load_dataset(Data("cifar10", validation=0.2, size=16))
    dataset = replace(dataset, augmentation=replace(dataset.augmentation, cutout=0))
    scores = {variant: [] for variant in arguments.variants}
    for seed in arguments.seeds:
        for variant, accuracies in scores.items():
            architecture = find_cell(variant, dataset, seed)
            accuracies.append(100 * validation_accuracy(architecture, dataset, seed))
            print(variant, seed, f"{accuracies[-1]:.2f}", architecture.notation(), flush=True)
    for variant, accuracies in scores.items():
        each = " ".join(f"{accuracy:.2f}" for accuracy in accuracies)
        print(f"{variant:28} mean {statistics.mean(accuracies):.2f}  ({each})")


if __name__ == "__main__":
    main()
