"""DARTS cells from three searches, and eight random ones within the same limits, trained alike.

The networks have 3 cells of 16 channels, and see CIFAR-10 at 16 px for one epoch.
"""

import statistics
from dataclasses import replace
from functools import cache

import torch

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.settings import Data
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.models.cells import space
from bayesnas.runs.memory import reusing_memory
from bayesnas.search.pipeline import Search
from bayesnas.search.settings import SearchSettings
from bayesnas.settings import Budget, Network, Training
from bayesnas.train.pipeline import CellTraining
from bayesnas.train.settings import TrainSettings

SIDE, NETWORK = 16, Network(cells=3, channels=16)
SEARCH = SearchSettings(1, network=NETWORK, budget=Budget(params=60_000))  # as the recorded cell
SHORT = TrainSettings(1, 0.1, drop_path=0, auxiliary=0, network=NETWORK)
SEARCHES, TRAININGS, RANDOM = range(3), range(3), range(8)
MOST_SPREAD, LEAST_ERRORS = 1.5, 2


@cache
def loaders_on(device):
    dataset = load_dataset(Data("cifar10", validation=0, size=SIDE))
    return make_loaders(dataset, 64, Hardware(Training(device=device)), cutout=0)


def search_of(seed, device):
    settings = replace(SEARCH, seed=seed, device=device)
    supernet = space("darts", (3, SIDE, SIDE), 10, cells=NETWORK.cells)
    return Search(supernet, loaders_on(device).train, settings, Hardware(settings))


def random_cell(seed, device):
    """What the search would keep if every operation's worth were a random number."""
    search = search_of(seed, device)
    worth = torch.rand(len(search.prior.alive))
    search.prior.alive = search.cycle.policy.controller.admit(worth.argsort(), 1, worth)
    return search.architecture()


def retrained(case, architecture, seeds, device):
    accuracies, loaders = [], loaders_on(device)
    for seed in seeds:
        settings = replace(SHORT, seed=seed, device=device)
        training = CellTraining(architecture, loaders.train, settings, Hardware(settings))
        result = training.run(Observer())
        accuracies.append(100 * training.trainer.evaluate(loaders.test).accuracy)
    spread = max(accuracies) - min(accuracies)
    return {
        "case": case,
        "MACs": result.macs,
        "params": result.params,
        "seeds": " ".join(f"{accuracy:.2f}" for accuracy in accuracies),
        "test %": statistics.mean(accuracies),
        "ok": spread <= MOST_SPREAD,
    }


def run(device):
    found, chance = [], []
    with reusing_memory():
        for seed in SEARCHES:
            cell = search_of(seed, device).run(Observer()).architecture
            yield (row := retrained(f"search {seed}", cell, [0] if seed else TRAININGS, device))
            found.append(row["test %"])
        for seed in RANDOM:
            yield (row := retrained(f"random {seed}", random_cell(seed, device), [seed], device))
            chance.append(row["test %"])
    lead = statistics.mean(found) - statistics.mean(chance)
    error = sum(statistics.variance(own) / len(own) for own in (found, chance)) ** 0.5
    yield {"case": "lead", "test %": lead, "error": error, "ok": lead > LEAST_ERRORS * error}
