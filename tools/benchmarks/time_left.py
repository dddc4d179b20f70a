"""The first estimate of the time left that a run shows after its first cycle, over the truth.

    OMP_NUM_THREADS=1 python -m tools.benchmarks.time_left

The truth is the time until the last step. Both are in CPU time, which a busy machine changes less.
"""

import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils.data import DataLoader, Dataset

from bayesnas.compress import compress
from bayesnas.engine.forecast import Forecast
from bayesnas.engine.observer import Observer
from bayesnas.search import search, space
from tools.benchmarks.compress_cost import BATCH, CASES, clock, trained
from tools.benchmarks.table import report

MOST_ERROR = 0.3


class Watching(Observer):
    wants_scores = True

    def __init__(self, now):
        self.now, self.forecast, self.cycles = now, Forecast(now), 0
        self.first = self.shown = self.ended = None

    def expect(self, stretches):
        self.cycles += 1
        self.forecast.seconds_left = None
        self.forecast.after_cycle(stretches)

    def progress(self, step, total):
        self.forecast.after_step(step, total)
        self.ended = self.now()
        if self.cycles and self.first is None:
            self.first, self.shown = self.forecast.seconds_left, self.ended


class Noisy(Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, label = self.samples[index]
        return inputs + 0.1 * torch.randn(()), label


def runs(device):
    batches, held_out = CASES["MLP"].loaders()
    mlp = partial(compress, trained(CASES["MLP"], batches, device)[0], validation=held_out)
    yield "MLP to 30%", partial(mlp, batches, budget=0.3, epochs=3)
    yield "MLP to 5%", partial(mlp, batches, budget=0.05, epochs=6)
    batches, held_out = CASES["CNN"].loaders()
    cnn = partial(compress, trained(CASES["CNN"], batches, device)[0], validation=held_out)
    augmented = DataLoader(Noisy(batches.dataset), BATCH, shuffle=True)
    yield "CNN to 5%, augmented", partial(cnn, augmented, budget=0.05, epochs=3)
    supernet = space("darts", (3, 16, 16), 10, cells=3, channels=8)
    options = {"epochs": 2, "cycles": 4, "curvature_samples": 128, "validation": held_out}
    yield "DARTS search", partial(search, supernet, batches, **options)


def run(device):
    now = partial(clock, device)
    for name, start in runs(device):
        shown = mock.MagicMock()
        shown.return_value.__enter__.return_value = watching = Watching(now)
        with (
            mock.patch("bayesnas.compress.pipeline.showing_progress", shown),
            mock.patch("bayesnas.search.function.showing_progress", shown),
            mock.patch("bayesnas.compress.outlook.time", SimpleNamespace(perf_counter=now)),
        ):
            start(device=device)
        truth = watching.ended - watching.shown
        ratio = watching.first / truth
        row = {
            "run": name,
            "cycles": watching.cycles,
            "seconds": truth,
            "estimate over truth": ratio,
        }
        print(row, file=sys.stderr, flush=True)
        yield row | {"ok": abs(ratio - 1) <= MOST_ERROR}


if __name__ == "__main__":
    sys.exit(not report("time-left", run("cpu"), as_json=False))
