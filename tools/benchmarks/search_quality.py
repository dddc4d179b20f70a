"""Found DARTS cells against random ones within the same limits, all retrained alike.

It runs on CIFAR-10 at 16 px, and scores on held-out training images.
"""

import statistics
from dataclasses import replace

import torch

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader, TrainingLoader
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.models.cells import space
from bayesnas.search.pipeline import Search
from bayesnas.search.settings import SearchSettings
from bayesnas.settings import Budget, Data, Network
from bayesnas.train.pipeline import CellTrainer
from bayesnas.train.settings import TrainSettings

SEARCH_SAMPLES = 20_000
NETWORK = Network(cells=5, channels=16)
BUDGET = Budget(params=0.17)  # the share that the default 3.4 M is of the usual network
SEEDS = {"search": range(3), "random": range(5)}


def find_cell(how, dataset, seed, device):
    quick = {"epochs": 1, "cycles": 6, "curvature_samples": 256}
    settings = SearchSettings(**quick, seed=seed, device=device, network=NETWORK, budget=BUDGET)
    torch.manual_seed(seed)
    subset = replace(dataset, train=dataset.train.subset(torch.arange(SEARCH_SAMPLES)))
    model = space("darts", dataset.shape, len(dataset.classes), cells=NETWORK.cells)
    search = Search(model, TrainingLoader(subset, 64, device), settings, Hardware(settings))
    if how == "search":
        return search.run(Observer()).architecture
    merit = torch.rand(len(search.prior.alive))
    search.prior.alive = search.cycle.controller.admit(merit.argsort(), 1, merit)
    return search.architecture()


def retrain(architecture, dataset, seed, device):
    settings = TrainSettings(epochs=2, lr=0.1, drop_path=0, auxiliary=0, seed=seed, device=device)
    batches = TrainingLoader(dataset, 64, device)
    trainer = CellTrainer(architecture, batches, settings, Hardware(settings))
    params = trainer.run(Observer()).params
    return params, trainer.evaluate(Loader(dataset, dataset.validation, 250, device))["accuracy"]


def run(device, seeds=SEEDS):
    dataset = load_dataset(Data("cifar10", validation=0.2, size=16))
    dataset = replace(dataset, augmentation=replace(dataset.augmentation, cutout=0))
    scores = {how: [] for how in seeds}
    for how, own in scores.items():
        for seed in seeds[how]:
            architecture = find_cell(how, dataset, seed, device)
            params, accuracy = retrain(architecture, dataset, seed, device)
            own.append(100 * accuracy)
            yield {"case": f"{how}, seed {seed}", "params": params, "validation %": own[-1]}
    ours, chance = map(statistics.mean, scores.values())
    yield {"case": "mean, less random's", "validation %": ours - chance, "ok": ours > chance}
