"""Searches through `Choice` in two chains of 81 networks, beside all of them trained alike.

`signals` is the one that the search was tuned on. A gap of 0 is the best network within the budget,
and 1 the mean of those that use over 80% of it.
"""

import copy
import itertools
import statistics
from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from torch import nn
from torch.nn import functional

from bayesnas.graph.cost import count_macs
from bayesnas.models.choice import named_choices, narrowed
from bayesnas.search import Budget, Choice, search

BATCHES, BATCH, EPOCHS = 100, 32, 4
SHARES = 0.3, 0.45, 0.6  # of the largest network's MACs
MOST_GAP = 0.1


def layer(conv):
    norm = nn.BatchNorm1d if isinstance(conv, nn.Conv1d) else nn.BatchNorm2d
    return nn.Sequential(conv, norm(conv.out_channels), nn.ReLU())


def signals():
    """Steps and waves under noise."""
    times = torch.arange(48.0)
    steps = (torch.randn(4000, 48) * (torch.rand(4000, 48) < 0.06)).cumsum(1)
    clean = (steps + torch.sin(times * torch.rand(4000, 1) + 6 * torch.rand(4000, 1)))[:, None]
    sizes = (1, 8), (8, 6), (6, 10), (10, 6)
    choices = [
        Choice({f"k{k}": layer(nn.Conv1d(*size, k, padding="same")) for k in (1, 3, 9)})
        for size in sizes
    ]
    return nn.Sequential(*choices, nn.Conv1d(6, 1, 1)), clean + torch.randn_like(clean), clean


def photos():
    """Patches of two photos, with most of their pixels missing."""
    images = torch.tensor(np.stack(load_sample_images().images)).float()
    images = functional.avg_pool2d(images.movedim(3, 1), 2) / 64 - 2
    patches = images.unfold(2, 8, 3).unfold(3, 8, 3).movedim(1, 3).flatten(0, 2)
    clean = patches[torch.randperm(len(patches))[:4000]]
    sizes = (3, 8), (8, 12), (12, 6), (6, 8)
    kernels = {"1x1": 1, "1x3": (1, 3), "3x3": 3}
    choices = [
        Choice({name: layer(nn.Conv2d(*size, k, padding="same")) for name, k in kernels.items()})
        for size in sizes
    ]
    seen = torch.rand(4000, 1, 8, 8) < 0.3
    return nn.Sequential(*choices, nn.Conv2d(8, 3, 1)), clean * seen, clean


def prepared(task, seed):
    """The data are the same for every seed."""
    torch.manual_seed(0)
    model, inputs, targets = task()
    torch.manual_seed(seed)
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    batches = list(zip(inputs.split(BATCH), targets.split(BATCH), strict=True))
    return model, batches[:BATCHES], batches[BATCHES:]


def trained_loss(model, batches, validation):
    optimizer, steps = torch.optim.Adam(model.parameters(), 0.02, fused=True), EPOCHS * len(batches)
    for step, (inputs, targets) in enumerate(batches * EPOCHS):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / steps)
        optimizer.zero_grad()
        functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    with torch.no_grad():
        return statistics.mean(
            float(functional.mse_loss(model.eval()(x), y)) for x, y in validation
        )


@cache
def every_network(task):
    """The MACs and the held-out loss of each, by its candidates."""
    model, batches, validation = prepared(task, 0)
    choices, table = dict(named_choices(model)), {}
    for keys in itertools.product(*(choice.candidates for choice in choices.values())):
        kept = set(zip(choices, keys, strict=True))
        network = copy.deepcopy(narrowed(model, lambda *option, kept=kept: option in kept))
        table[keys] = count_macs(network, batches[0][0]), trained_loss(network, batches, validation)
    return table


def searched(task, table, share, seeds):
    budget = share * max(macs for macs, _ in table.values())
    best = min(loss for macs, loss in table.values() if macs <= budget)
    chance = statistics.mean(loss for macs, loss in table.values() if 0.8 < macs / budget <= 1)
    found = []
    for seed in seeds:
        model, batches, validation = prepared(task, seed)
        options = {"loss": "mse", "validation": validation, "seed": seed}
        chosen = search(model, batches, budget=Budget(macs=budget), **options).chosen
        found.append(table[tuple(key for (key,) in chosen.values())])
    return {
        "case": f"{task.__name__}, {share:.0%} of the MACs",
        "best loss": best,
        "random loss": chance,
        "gaps": " ".join(f"{(loss - best) / (chance - best):.2f}" for _, loss in found),
        "gap": (statistics.mean(loss for _, loss in found) - best) / (chance - best),
        "budget used": statistics.mean(macs for macs, _ in found) / budget,
    }


def run(device, seeds=range(3)):
    for task in signals, photos:
        yield from (rows := [searched(task, every_network(task), x, seeds) for x in SHARES])
        gap = statistics.mean(row["gap"] for row in rows)
        yield {"case": task.__name__, "gap": gap, "ok": gap <= MOST_GAP}
