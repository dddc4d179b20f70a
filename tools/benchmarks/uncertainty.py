"""The quality of predictions with uncertainty.

    python -m tools.benchmarks.uncertainty regression digits
    python -m tools.benchmarks.uncertainty compressed --runs 'runs/lenet5-{seed}'

`regression` and `digits` compare the Laplace posterior with Monte Carlo dropout and mean-field
variational inference. Each picks among three values of one knob on the first seed's validation
data, and then tunes its scale on every seed's. `compressed` takes the runs of compress/lenet5.sh,
and compares with temperature scaling on MNIST's test images, upright and rotated.
"""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from bayesnas.bayes.posterior import best_scale, widest_scale
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import make_loaders
from bayesnas.data.settings import Data
from bayesnas.engine.hardware import Hardware
from bayesnas.settings import Training
from bayesnas.task import Task, task_for
from bayesnas.uncertainty import Classes, laplace
from bayesnas.uncertainty.held_out import predict_held_out
from tools.benchmarks.table import report
from tools.benchmarks.uncertainty_peers import METHODS

NOISE, COVERAGE, WEIGHT_DECAY = 0.2, (0.92, 0.98), 5e-4
LEAST_SHIFTED_COVERAGE = 0.85
ANGLES = (15, 30, 45, 60, 75, 90)


@dataclass
class Problem:
    build: object
    settings: Training
    train: object
    samples: int
    validation: list
    test: list
    shifted: list = field(default_factory=list)
    objective: Task | None = None


def regression_task(seed, device):
    """The shifted inputs come from a cube twice as wide as that of the others."""
    generator = torch.Generator().manual_seed(seed)

    def made_up(count, reach=1):
        x = reach * (2 * torch.rand(count, 3, generator=generator) - 1)
        y = (3 * x[:, :1]).sin() + x[:, 1:2] * x[:, 2:]
        return x, y + NOISE * torch.randn(count, 1, generator=generator)

    train = DataLoader(TensorDataset(*made_up(512)), 64, shuffle=True)
    held_out = [[made_up(*size)] for size in ((512,), (5000,), (5000, 2))]
    settings = Training(150, 0.05, weight_decay=WEIGHT_DECAY, loss="mse", seed=seed, device=device)
    return Problem(partial(_two_hidden_layers, 3, 1), settings, train, 512, *held_out)


def digits_task(seed, device):
    settings = Training(40, 0.05, weight_decay=WEIGHT_DECAY, seed=seed, device=device)
    data = Data("digits", validation=0.25, augment=False)
    train, *held_out = make_loaders(load_dataset(data), 64, Hardware(settings))
    build = partial(_two_hidden_layers, 64, 10)
    return Problem(build, settings, train, len(train.targets), *map(list, held_out))


def _two_hidden_layers(inputs, outputs):
    hidden = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, outputs))


def trial(task, method, knob, tolerance):
    """The validation log-likelihood, and a function that scores the test data."""
    torch.manual_seed(task.settings.seed)
    began, model = time.process_time(), task.build()
    task = replace(task, objective=task_for(model, task.validation[0], task.settings.loss))
    sampler_at = method(model, task, task.settings, knob)

    def scores(scale, batches, noise=None):
        found = predict_held_out(sampler_at(scale), batches, task.objective, noise)
        return found.scores(), found.noise

    def merit(scale):
        found = predict_held_out(sampler_at(scale), task.validation, task.objective)
        return found.scores()["log_likelihood"] * len(found.targets)

    scale = widest_scale(merit, tolerance) if tolerance else best_scale(merit)
    validation, noise = scores(scale, task.validation)
    seconds = time.process_time() - began

    def test():
        figures = {"scale": scale, **scores(scale, task.test, noise)[0]}
        point_noise = scores(0, task.validation)[1]
        figures["point log_likelihood"] = scores(0, task.test, point_noise)[0]["log_likelihood"]
        if task.shifted:
            figures["shifted coverage"] = scores(scale, task.shifted, noise)[0]["coverage"]
        return figures | {"CPU seconds": seconds}

    return validation["log_likelihood"], test


def contest(make_task, device, seeds):
    tasks = [make_task(seed, device) for seed in seeds]
    for name, (method, knobs, tolerance) in METHODS.items():
        run = partial(trial, method=method, tolerance=tolerance)
        tried = {knob: run(tasks[0], knob=knob) for knob in knobs}
        print(name, {knob: merit for knob, (merit, _) in tried.items()}, file=sys.stderr)
        knob = max(tried, key=lambda knob: tried[knob][0])
        outcomes = [tried[knob][1](), *(run(task, knob=knob)[1]() for task in tasks[1:])]
        row = {"method": name, "knob": knob, **_spread(outcomes)}
        if name == "Laplace" and "coverage" in row:
            inside = all(COVERAGE[0] <= each["coverage"] <= COVERAGE[1] for each in outcomes)
            shifted = statistics.mean(each["shifted coverage"] for each in outcomes)
            row["ok"] = inside and shifted >= LEAST_SHIFTED_COVERAGE
        yield row


def compressed(device, seeds=(0, 1, 2), runs="runs/lenet5-{seed}"):
    dataset = load_dataset(Data("mnist"), mean=[0], std=[1])  # an export standardises for itself
    train, *held_out = make_loaders(dataset, 500, Hardware(Training(device=device)))
    validation, test = map(list, held_out)
    images = {"upright": test, "rotated": [(_rotated(x), y) for x, y in test]}
    for seed in seeds:
        if not (file := Path(runs.format(seed=seed), "model.pt2")).exists():
            sys.exit(f"{file} is missing: run compress/lenet5.sh, or give --runs.")
        torch.manual_seed(seed)
        model = torch.export.load(file).module().to(device)
        posterior = laplace(model, train, validation)
        point = replace(posterior, scale=0.0)
        sides = {
            "point": point.scores,
            "temperature": partial(_temperature_scaled, point, validation),
            "diagonal": laplace(model, train, validation, covariance="diagonal").scores,
            "posterior": posterior.scores,
        }
        for name, batches in images.items():
            found = {side: scores(batches) for side, scores in sides.items()}
            row = {"seed": seed, "images": name, "scale": posterior.scale}
            for key in "log_likelihood", "ece":
                row |= {f"{side} {key}": scores[key] for side, scores in found.items()}
            if name == "rotated":
                row["ok"] = row["posterior log_likelihood"] > row["temperature log_likelihood"]
            yield row


def _rotated(images):
    """By each of `ANGLES` in turn."""
    angles = images.new_tensor(ANGLES).deg2rad()[torch.arange(len(images)) % len(ANGLES)]
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    turns = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    grid = functional.affine_grid(turns, images.shape, align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


def _temperature_scaled(point, validation, test):
    """The usual remedy for overconfidence: divide the logits by one tuned number."""
    tuning, scored = (point.held_out(batches)[:2] for batches in (validation, test))

    def scores(temperature, found, targets):
        return Classes(found.logits / temperature).scores(targets)

    temperatures = torch.logspace(-0.5, 0.5, 101).tolist()
    return scores(max(temperatures, key=lambda t: scores(t, *tuning)["log_likelihood"]), *scored)


def _spread(outcomes):
    row = {}
    for key in outcomes[0]:
        values = [outcome[key] for outcome in outcomes]
        row[key] = f"{statistics.mean(values):.4g} ({min(values):.4g} to {max(values):.4g})"
    return row


def regression(device, seeds=(0, 1, 2, 3, 4)):
    return contest(regression_task, device, seeds)


def digits(device, seeds=(0, 1, 2)):
    return contest(digits_task, device, seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=["regression", "digits", "compressed"])
    parser.add_argument("--runs", default="runs/lenet5-{seed}")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    cases = {
        "regression": regression,
        "digits": digits,
        "compressed": lambda device: compressed(device, runs=given.runs),
    }
    passed = [report(name, cases[name](given.device), given.json) for name in given.cases]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
