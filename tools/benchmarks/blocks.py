"""`space=blocks` against hand-designed and random networks, and on data that it was not tuned on.

All networks get one recipe and as many epochs, the search's included. Times are the process's.
"""

import statistics
import time
from contextlib import nullcontext
from dataclasses import fields
from functools import cache

import torch

from bayesnas.data.load import load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.scores import held_out_scores
from bayesnas.data.settings import Data
from bayesnas.deploy.speed import as_deployed
from bayesnas.engine.descent import trainable
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.observer import Observer
from bayesnas.engine.trainer import Trainer
from bayesnas.engine.workload import Customs
from bayesnas.graph.cost import count_macs, count_params
from bayesnas.graph.latency import milliseconds
from bayesnas.kernels.dispatch import as_exported
from bayesnas.models.blocks.network import BlockNetwork
from bayesnas.models.blocks.space import BlockSpace
from bayesnas.runs.memory import reusing_memory
from bayesnas.search.block_search import BlockSearch
from bayesnas.search.settings import SearchSettings
from bayesnas.settings import Budget
from bayesnas.task import Batch
from bayesnas.train.block_recipe import begin_recipe, block_defaults
from tools.benchmarks.block_rivals import HAND_DESIGNED, hand_designed, random_design
from tools.benchmarks.timing import median_seconds

EPOCHS, SEEDS = 3, range(3)
LEAD_OVER_HAND, LEAD_OVER_RANDOM, MOST_TRAININGS, LEAST_SPEED = 1, 2, 3, 2
# The data, the MACs and the epochs; then the test score that is to be reached.
OTHER_DATA = [("mnist", 78_000, 20, "accuracy", 0.992), ("ecg", 1e7, 20, "f1", 0.77)]
LONG = "cifar10", 12.5e6 / 4, 30, "accuracy", 0.85


def recipe(device, **changes):
    names = block_defaults().keys() & {item.name for item in fields(SearchSettings)}
    usual = {name: block_defaults()[name] for name in names}
    return SearchSettings(**usual | {"baseline": False, "device": device} | changes)


@cache
def loaders_of(name, device):
    size, hardware = block_defaults()["batch_size"], Hardware(recipe(device))
    return make_loaders(load_dataset(Data(name)), size, hardware, cutout=0)


def figures(case, model, loaders, started):
    seconds, example = time.process_time() - started, next(iter(loaders.test))[0]
    scores = held_out_scores(model.to(example.device), loaders)
    row = {"case": case, "MACs": count_macs(model, example), "params": count_params(model)}
    shown = ("validation_accuracy", "test_accuracy", "validation_f1", "test_f1")
    return row | {key: 100 * scores[key] for key in shown if key in scores} | {"seconds": seconds}


@reusing_memory()
def trained(case, make, device, seed=0):
    settings, loaders = recipe(device, epochs=EPOCHS, seed=seed), loaders_of("cifar10", device)
    (hardware := Hardware(settings)).seed(seed)
    hardware.place(model := make())
    started, trainer = time.process_time(), Trainer(model, loaders.train, settings, hardware)
    begin_recipe(trainer, model, trainable(model), settings.smoothing)
    trainer.train()
    return figures(case, model, loaders, started)


@reusing_memory()
def searched(name, macs, epochs, device, seed, **changes):
    changes = {"epochs": epochs, "seed": seed, "budget": Budget(macs=macs)} | changes
    settings = recipe(device, **changes)
    loaders = loaders_of(name, device)
    started, dataset = time.process_time(), loaders.train.dataset
    space = BlockSpace(dataset.shape, len(dataset.classes))
    found = BlockSearch(space, loaders.train, settings, Hardware(settings), Customs()).run(
        Observer()
    )
    return figures(f"{name}, search {seed}", found.model, loaders, started), found


def mean(rows, key="test_accuracy"):
    return statistics.mean(row[key] for row in rows)


def cifar10(device, macs):
    searches, results = zip(
        *(searched("cifar10", macs, EPOCHS, device, s) for s in SEEDS), strict=True
    )
    afresh = [
        trained(f"search {seed} afresh", lambda x=x: BlockNetwork(x.architecture), device, seed)
        for seed, x in zip(SEEDS, results, strict=True)
    ]
    hand = [trained(x, lambda x=x: hand_designed(x, macs), device) for x in HAND_DESIGNED]
    chance = [
        trained(f"random {seed}", lambda s=seed: BlockNetwork(random_design(s, macs)), device, seed)
        for seed in range(5)
    ]
    halves = [searched("cifar10", macs / 2, EPOCHS, device, seed)[0] for seed in SEEDS]
    yield from (*searches, *afresh, *hand, *chance, *halves)
    best = max(hand, key=lambda row: row["validation_accuracy"])
    for name, rows, least in ("hand", [best], LEAD_OVER_HAND), ("random", chance, LEAD_OVER_RANDOM):
        lead = mean(searches) - mean(rows)
        yield {"case": f"lead over {name}", "test_accuracy": lead, "ok": lead >= least}
    lead = mean(halves) - mean([best])
    yield {"case": "lead over hand, at half the MACs", "test_accuracy": lead, "ok": lead >= 0}
    cost = mean(searches, "seconds") / mean(afresh, "seconds")
    yield {"case": "search over afresh", "seconds": cost, "ok": cost <= MOST_TRAININGS}


def reaching(device, goals, seeds):
    for name, macs, epochs, measure, least in goals:
        yield from (rows := [searched(name, macs, epochs, device, seed)[0] for seed in seeds])
        score = mean(rows, key := f"test_{measure}")
        yield {"case": f"{name}, mean", key: score, "ok": score >= 100 * least}


def within_latency(device):
    """Also within half of ResNet-8's time for one image in onnxruntime, less 5% for noise."""
    name, macs, epochs, _, least = LONG
    image = Batch((torch.randn(1, 3, 32, 32),))
    rival = as_deployed(HAND_DESIGNED["ResNet-8"](16).eval(), image, None)
    budget = Budget(macs=macs, latency=0.95 * milliseconds([rival], image)[0] / 2)
    row, found = searched(name, macs, epochs, device, 0, budget=budget, onnx=True, latency_batch=1)
    ours, theirs = milliseconds([as_deployed(found.model.cpu(), image, None), rival], image)
    ok = row["test_accuracy"] >= 100 * least and ours <= theirs / 2
    yield row | {"ms": ours, "over ResNet-8": ours / theirs, "ok": ok}


@reusing_memory()
def steps(device):
    """The passes of a supernet, fused and with PyTorch's own operators in channels-last."""
    for shape, macs in ((3, 32, 32), 2.5e6), ((1, 28, 28), 78_000), ((1, 3000), 5e6):
        model = BlockNetwork(BlockSpace(shape, 10).supernet_for({"macs": macs}))
        Hardware(recipe(device)).place(model)
        inputs = torch.randn(128, *shape[1:], shape[0], device=device).movedim(-1, 1)
        seconds = []
        for context in nullcontext, as_exported:
            with context():
                step = lambda: model(inputs).square().mean().backward()  # noqa: B023, E731
                seconds.append(median_seconds(step, device, 3, clock=time.process_time))
        speed = seconds[1] / seconds[0]
        yield {
            "case": f"{list(shape)}, {macs:,.0f} MACs",
            "speed/plain": speed,
            "ok": speed >= LEAST_SPEED,
        }
