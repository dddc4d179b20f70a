"""The recorded CIFAR-10 cell against random ones within the same limits, all retrained alike."""

import statistics
from dataclasses import replace
from pathlib import Path

import torch

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.settings import Data
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.graph.cost import count_params
from bayesnas.models.architecture import Architecture
from bayesnas.models.cells import FoundNetwork, space
from bayesnas.search.pipeline import Search
from bayesnas.search.settings import SearchSettings
from bayesnas.settings import Network
from bayesnas.train.pipeline import CellTraining
from bayesnas.train.settings import TrainSettings

FOUND = Path(__file__).resolve().parents[2] / "search/cifar10-darts/architecture.json"
SHORT = TrainSettings(1, 0.1, drop_path=0, auxiliary=0, network=Network(cells=8, channels=16))
SEEDS = {"found": range(3), "random": range(5)}


def random_cell(seed):
    """What the default search would keep if every operation's worth were a random number."""
    settings = SearchSettings(seed=seed, device="cpu")
    batches = [(torch.zeros(2, 3, 32, 32), torch.arange(2))]
    search = Search(space("darts", (3, 32, 32), 10), batches, settings, Hardware(settings))
    worth = torch.rand(len(search.prior.alive))
    search.prior.alive = search.cycle.policy.controller.admit(worth.argsort(), 1, worth)
    return search.architecture()


def retrained(kind, seed, device):
    architecture = Architecture.load(FOUND) if kind == "found" else random_cell(seed)
    settings = replace(SHORT, seed=seed, device=device)
    hardware = Hardware(settings)
    batches, _, test = make_loaders(
        load_dataset(Data("cifar10", validation=0)), 64, hardware, cutout=0
    )
    training = CellTraining(architecture, batches, settings, hardware)
    return {
        "case": f"{kind}, seed {seed}",
        "params at full size": count_params(FoundNetwork(architecture)),
        "params": training.run(Observer()).params,
        "test %": 100 * training.trainer.evaluate(test).accuracy,
    }


def run(device):
    rows = {kind: [retrained(kind, seed, device) for seed in SEEDS[kind]] for kind in SEEDS}
    ours, chance = (statistics.mean(row["test %"] for row in own) for own in rows.values())
    margin = {"case": "found, less random", "test %": ours - chance, "ok": ours > chance}
    return [*rows["found"], *rows["random"], margin]
