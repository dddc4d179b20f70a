"""The time and memory of a compression to 30% of the MACs, beside fine-tuning the dense network.

    OMP_NUM_THREADS=1 python -m tools.benchmarks.compress_cost [CASE ...]

The dense network's own epochs, before and after the compressions, give the baseline.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bayesnas.compress import Budget, compress
from bayesnas.compress.settings import CompressSettings
from bayesnas.data.load import load_dataset
from bayesnas.data.loader import Loader
from bayesnas.data.settings import Data
from bayesnas.engine.hardware import Hardware
from bayesnas.engine.trainer import Trainer
from bayesnas.graph.cost import count_macs
from bayesnas.models.resnet import BasicBlock
from bayesnas.runs.memory import reusing_memory
from bayesnas.settings import Training
from tools.benchmarks.compress_clock import Stopwatch
from tools.benchmarks.compress_peer import Peer
from tools.benchmarks.table import report
from tools.benchmarks.timing import in_new_process, now, peak_megabytes

SHARE, BATCH, HELD_OUT = 0.3, 128, 512
MOST_TIME = {2: 1.0, 20: 0.6}  # by epochs, as a share of the dense network's
MOST_MEMORY = 2.0


def cnn():
    shapes = (32, 32, 1), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1)
    stem = nn.Conv2d(3, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()
    blocks = (BasicBlock(*shape, project=True) for shape in shapes)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


class Transformer(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, 4)
        self.places = nn.Parameter(0.02 * torch.randn(1, 16, width))
        block = partial(nn.TransformerEncoderLayer, dropout=0, batch_first=True, norm_first=True)
        self.blocks = nn.Sequential(*(block(width, 8, 4 * width) for _ in range(4)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x):
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.places
        return self.head(self.norm(self.blocks(tokens)).mean(1))


def mlp():
    hidden = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(1024, 10))


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    data: Data
    samples: int
    has_peer: bool = True  # the peer leaves the transformer's attention whole, and misses 30%

    def loaders(self):
        """A user's, for training and for validation."""
        dataset = load_dataset(self.data)
        both = next(iter(Loader(dataset, dataset.train, self.samples + HELD_OUT)))
        parts = zip(*(x.contiguous().split([self.samples, HELD_OUT]) for x in both), strict=True)
        training, held_out = (TensorDataset(*part) for part in parts)
        return DataLoader(training, BATCH, shuffle=True), DataLoader(held_out, BATCH)


CASES = {
    "CNN": Case(cnn, Data("cifar10", size=16), 4096),
    "transformer": Case(Transformer, Data("cifar10", size=16), 4096, has_peer=False),
    "MLP": Case(mlp, Data("mnist"), 16384),
}


def clock(device):
    return time.process_time() if device == "cpu" else now(device)


def timed(function, device):
    start = clock(device)
    return function(), clock(device) - start


def plain_epoch(model, batches, device, lr=0.02):
    """As a user would write it."""
    model.to(device, memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(model.parameters(), lr, 0.9, weight_decay=5e-4, fused=True)
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()


def trained(case, batches, device):
    """With the seconds of its last epoch."""
    torch.manual_seed(0)
    plain_epoch(model := case.build(), batches, device)
    _, seconds = timed(partial(plain_epoch, model, batches, device, 0.005), device)
    return model.eval(), seconds


def peer_run(model, batches, macs, epochs, device):
    options = {"cycles": 1, "multiple": 8, "budget": Budget(macs=macs), "device": device}
    settings, watch = CompressSettings(epochs, **options), Stopwatch(partial(clock, device))
    return Peer(
        model, batches, settings, Hardware(settings), ("L2", "uniform"), watch
    ).run(), watch.elapsed


def added_megabytes(name, weights, batches, device, compresses):
    """To a process that has loaded the libraries, but not the model."""
    warm_up(device)
    before, model = peak_megabytes(device), CASES[name].build()
    model.load_state_dict(weights)
    if compresses:
        compress(model, batches, budget=SHARE, epochs=2, device=device)
    else:
        plain_epoch(model, batches[:3], device)
    return peak_megabytes(device) - before


def warm_up(device):
    model = nn.Sequential(nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2))
    compress(model, [torch.randn(32, 1, 2, 2)], epochs=1, device=device)


def rows(name, device):
    batches, held_out = CASES[name].loaders()
    model, first = trained(CASES[name], batches, device)
    example = next(iter(batches))[0].to(device)
    macs, training = count_macs(model, example), Training(1, device=device)
    own_loop = Trainer(copy.deepcopy(model), batches, training, Hardware(training))
    _, own_epoch = timed(own_loop.train, device)
    for epochs, most in MOST_TIME.items():
        options = {"budget": SHARE, "epochs": epochs, "validation": held_out, "device": device}
        result, seconds = timed(
            partial(compress, model, batches, progress=False, **options), device
        )
        _, second = timed(partial(plain_epoch, copy.deepcopy(model), batches, device), device)
        ratio, first = seconds / (epochs * statistics.mean([first, second])), second
        row = {
            "model": name,
            "epochs": epochs,
            "seconds": seconds,
            "our MACs": result.macs / macs,
            "over dense": ratio,
            "over dense in our loop": seconds / (epochs * own_epoch),
        }
        if CASES[name].has_peer and epochs == min(MOST_TIME):  # where our measuring weighs most
            peer, peer_seconds = peer_run(model, batches, round(SHARE * macs), epochs, device)
            row |= {
                "peer MACs": count_macs(peer, example) / macs,
                "over peer": seconds / peer_seconds,
            }
        yield row | {"ok": ratio <= most and row.get("over peer", 0) <= 1}
    given = name, model.state_dict(), list(islice(batches, 8)), device
    dense, ours = (in_new_process(added_megabytes, *given, flag) for flag in (False, True))
    yield {"model": name, "memory over dense": ours / dense, "ok": ours <= MOST_MEMORY * dense}


def run(device, names=CASES):
    warm_up(device)
    with reusing_memory():  # on all sides
        for name in names:
            for row in rows(name, device):
                print(row, file=sys.stderr, flush=True)
                yield row


if __name__ == "__main__":
    sys.exit(not report("compress-cost", run("cpu", sys.argv[1:] or CASES), as_json=False))
