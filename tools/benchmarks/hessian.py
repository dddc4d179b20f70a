"""What `hessian_diagonal` costs beside a gradient step, and beside BackPACK."""

import statistics
import warnings
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torchvision import models

from bayesnas.curvature import METHODS, hessian_diagonal
from bayesnas.models.lenet import lenet5
from bayesnas.models.resnet import resnet33
from tools.benchmarks.timing import in_new_process, now, peak_megabytes, relative_error

MOST_DIAGONAL_STEPS, MOST_MEMORY = 1.5, 2
LEAST_MEGABYTES = 20  # a smaller step counts as this: the allocator is no more exact


def cifar_resnet18(classes):
    """torchvision's, whose layers BackPACK can convert."""
    model = models.resnet18(num_classes=classes)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    return model


BUILDERS = {
    "LeNet-5": lambda classes: lenet5(classes=classes),
    "ResNet-18": cifar_resnet18,
    "stock ResNet-18": lambda classes: models.resnet18(num_classes=classes),
    "MobileNetV3-Small": lambda classes: models.mobilenet_v3_small(num_classes=classes),
    "1-D ResNet-33": lambda classes: resnet33(classes=classes),
}


class Case(NamedTuple):
    model: str
    shape: tuple[int, ...]
    classes: int
    batches: int
    goal: float | None = None  # times BackPACK's speed
    methods: tuple[str, ...] = METHODS


CASES = [
    Case("LeNet-5", (256, 1, 28, 28), 10, 12, goal=1),
    Case("LeNet-5", (8, 1, 28, 28), 10, 500, goal=1),
    Case("ResNet-18", (32, 3, 32, 32), 10, 3, goal=2),
    Case("stock ResNet-18", (8, 3, 224, 224), 1000, 4, methods=METHODS[:2]),
    Case("stock ResNet-18", (8, 3, 32, 32), 1000, 1, methods=("exact",)),
    Case("MobileNetV3-Small", (8, 3, 224, 224), 10, 4),
    Case("1-D ResNet-33", (8, 1, 3000), 4, 4),
]


def gradient_steps(model, batches, method):
    for inputs, targets in batches:
        model.zero_grad()
        functional.cross_entropy(model(inputs), targets).backward()


def ours(model, batches, method):
    return hessian_diagonal(model, batches, method=method)


def peer(model, batches, method):
    from backpack import backpack, extend, extensions

    warnings.filterwarnings("ignore", "Full backward hook")
    extension = extensions.DiagGGNExact() if method == "exact" else extensions.DiagGGNMC()
    model = extend(model.eval(), use_converter=not isinstance(model, nn.Sequential))
    loss = extend(nn.CrossEntropyLoss())
    for inputs, targets in batches:
        with backpack(extension):
            loss(model(inputs), targets).backward()
    return {name: getattr(weight, extension.savefield) for name, weight in model.named_parameters()}


def setup(case, device):
    torch.manual_seed(0)
    batch = torch.randn(case.shape), torch.randint(case.classes, case.shape[:1])
    return BUILDERS[case.model](case.classes).to(device), [x.to(device) for x in batch]


def measure(consume, method, case, device):
    """Memory is what the work adds to a process that holds the model and has loaded all code."""
    model, batch = setup(case, device)
    consume(lenet5().to(device), [setup(CASES[1], device)[1]], method)
    before, times = peak_megabytes(device), []

    def batches():
        for _ in range(case.batches):
            times.append(now(device))
            yield batch

    consume(model, batches(), method)
    times.append(now(device))
    first, *later = (end - start for start, end in pairwise(times))
    seconds = statistics.mean(later or [first])
    return {"seconds": seconds, "first": first, "MB": peak_megabytes(device) - before}


def disagreement(case, device):
    model, batch = setup(case._replace(shape=(2, *case.shape[1:])), device)
    mine, theirs = (form(model, [batch], "exact") for form in (ours, peer))
    return relative_error(list(mine.values()), [theirs[name] for name in mine])


def run(device, cases=CASES):
    for case in cases:
        step = in_new_process(
            measure, gradient_steps, None, case._replace(batches=max(case.batches, 6)), device
        )
        for method in case.methods:
            own = in_new_process(measure, ours, method, case, device)
            row = {"case": f"{case.model}, {list(case.shape)}, {case.classes} classes"}
            row |= {"method": method, "steps": own["seconds"] / step["seconds"]}
            row |= {"start-up s": own["first"] - own["seconds"], "added MB": own["MB"]}
            row["memory/step"] = own["MB"] / max(step["MB"], LEAST_MEGABYTES)
            met = [row["memory/step"] <= MOST_MEMORY]
            if method == "diagonal":
                met.append(row["steps"] <= MOST_DIAGONAL_STEPS)
            elif case.goal:
                theirs = in_new_process(measure, peer, method, case, device)
                row["speed/BackPACK"] = theirs["seconds"] / own["seconds"]
                met.append(row["speed/BackPACK"] >= case.goal)
                if method == "exact":
                    row["difference"] = in_new_process(disagreement, case, device)
                    met.append(row["difference"] <= 1e-3)
            yield row | {"ok": all(met)}
